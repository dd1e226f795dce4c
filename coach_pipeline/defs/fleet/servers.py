"""This machine's own PostgreSQL and Redis programs."""

import os
import pwd
import secrets
import shutil
import subprocess
from pathlib import Path
from typing import Any

from coach_runtime.errors import SetupError


def find_program(name: str) -> str:
    # Debian keeps PostgreSQL's off the path.
    debian = sorted(
        Path("/usr/lib/postgresql").glob(f"*/bin/{name}"), key=lambda p: (len(str(p)), p)
    )
    if found := shutil.which(name) or (debian and str(debian[-1])):
        return found
    raise SetupError(
        f"{name} is not installed. Run `sudo apt-get install postgresql redis-server`, or put "
        "conda-forge's postgresql and redis-server on the path."
    )


def write_secret(path: Path, text: str) -> None:
    path.unlink(missing_ok=True)
    path.touch(0o600)
    path.write_text(text)


class Postgres:
    """A private cluster in `folder`. It refuses to run as root, so root lends it another name."""

    def __init__(self, folder: Path) -> None:
        self._folder = folder / "postgres"
        self._data, self._password = self._folder / "data", self._folder / "password"
        self._programs = Path(find_program("initdb")).resolve().parent
        self._prefix: list[str] = []
        self.identity: dict[str, Any] = {"cwd": "/"}  # For `subprocess`.
        if os.geteuid() == 0:
            self._step_down()

    def _step_down(self) -> None:
        names = {user.pw_name: user for user in pwd.getpwall()}
        user = names.get("postgres") or names["nobody"]
        if all(parent.stat().st_mode & 0o001 for parent in self._folder.resolve().parents):
            self.identity |= {"user": user.pw_uid, "group": user.pw_gid, "extra_groups": []}
        else:  # Another user could not reach the folder.
            self._prefix = ["unshare", f"--map-user={user.pw_uid}"]

    def prepare(self) -> str:
        """Make the cluster if there is none. Returns its password."""
        if not (self._data / "PG_VERSION").exists():
            self._folder.mkdir(0o700, exist_ok=True)
            write_secret(self._password, secrets.token_hex(16))
            for path in (self._folder, self._password):
                os.chown(path, self.identity.get("user", -1), self.identity.get("group", -1))
            command = [*self._program("initdb"), "--username=coach", "--auth=scram-sha-256"]
            command += [f"--pwfile={self._password}", "--encoding=UTF8", "--no-locale"]
            done = subprocess.run(command, capture_output=True, text=True, **self.identity)
            if done.returncode:
                raise SetupError(
                    f"PostgreSQL could not make {self._data}: {done.stderr.strip()[-500:]}\n"
                    "Run this as an ordinary user, with a home on a local disk."
                )
        return self._password.read_text()

    def command(self, port: int) -> list[str]:
        return [*self._program("postgres"), "-h", "127.0.0.1", "-p", str(port), "-k", ""]

    def _program(self, name: str) -> list[str]:
        return [*self._prefix, str(self._programs / name), "-D", str(self._data)]
