"""`coach fleet`: PostgreSQL, Redis, the UI and workers, all on this machine and on loopback."""

import os
import pwd
import secrets
import shutil
import signal
import subprocess
import sys
from contextlib import suppress
from pathlib import Path
from typing import Any

from coach_pipeline.defs.fleet.membership import is_announced
from coach_pipeline.defs.fleet.services import POSTGRES, REDIS, Services, local_variables
from coach_pipeline.defs.processes import Service, Supervisor, free_port
from coach_pipeline.home.layout import Home
from coach_runtime.console import say
from coach_runtime.errors import SetupError
from coach_runtime.models.devices import usable_cores

_COACH = [sys.executable, "-P", "-m", "coach_pipeline"]


def run_fleet(home: Home, port: int, workers: int, gpus: list[int]) -> None:
    """Run the fleet until KeyboardInterrupt."""
    variables_file = local_variables(home)
    folder = variables_file.parent
    folder.mkdir(parents=True, exist_ok=True)
    with Supervisor() as supervisor, suppress(KeyboardInterrupt):
        services = Services(_start_postgres(supervisor, folder), _start_redis(supervisor, folder))
        supervisor.wait_until(services.check_postgres)
        supervisor.wait_until(services.check_redis)
        _write_secret(variables_file, f"{POSTGRES}={services.postgres}\n{REDIS}={services.redis}\n")
        supervisor.callback(variables_file.unlink, missing_ok=True)

        environment = os.environ | {POSTGRES: services.postgres, REDIS: services.redis}
        environment |= {"COACH_HOME": str(home.folder), "DAGSTER_HOME": ""}
        command = [*_COACH, "ui", f"--port={port}"]
        supervisor.add(Service("The UI", command, {"env": environment}, log=folder / "ui.log"))
        supervisor.wait_until(lambda: _require_announced(services))

        environment = {"OMP_NUM_THREADS": str(max(usable_cores() // workers, 1))} | environment
        for number in range(workers):
            name = f"worker-{number + 1}"
            command = [*_COACH, "worker", "--queue=gpu", "--queue=cpu", f"--name={name}"]
            if gpus:
                command += [f"--gpu={gpu}" for gpu in gpus[number % len(gpus) :: workers]]
            supervisor.add(Service(name, command, {"env": environment}, log=folder / f"{name}.log"))
        say(f"PostgreSQL, Redis and {workers} worker(s) have started. Their logs are in {folder}.")
        say(f"Drop datasets into {home.datasets}. The UI will be at http://127.0.0.1:{port}")
        supervisor.keep_running()
    say("The fleet has stopped. A run that was cut short goes on at the next start.")


def find_program(name: str) -> str:
    if found := shutil.which(name):
        return found
    # Debian keeps PostgreSQL's programs off the path, in a folder for each version.
    if debian := [str(path) for path in Path("/usr/lib/postgresql").glob(f"*/bin/{name}")]:
        return max(debian, key=lambda path: (len(path), path))
    raise SetupError(
        f"{name} is not installed. Run `sudo apt-get install postgresql redis-server`, or put "
        "conda-forge's postgresql and redis-server on the path."
    )


def _start_postgres(supervisor: Supervisor, folder: Path) -> str:
    """Start a private cluster, which is made if there is none. Return its URL."""
    cluster = folder / "postgres"
    data = cluster / "data"
    password = cluster / "password"
    programs = Path(find_program("initdb")).resolve().parent
    prefix, user = _drop_root(cluster)
    if not (data / "PG_VERSION").exists():
        cluster.mkdir(0o700, exist_ok=True)
        _write_secret(password, secrets.token_hex(16))
        for path in (cluster, password):
            os.chown(path, user.get("user", -1), user.get("group", -1))
        command = [*prefix, str(programs / "initdb"), "-D", str(data), "--encoding=UTF8"]
        command += ["--no-locale", "--auth=scram-sha-256"]
        command += ["--username=coach", f"--pwfile={password}"]
        done = subprocess.run(command, capture_output=True, text=True, cwd="/", **user)
        if done.returncode:
            raise SetupError(
                f"PostgreSQL could not make {data}: {done.stderr.strip()[-500:]}\n"
                "Run this as an ordinary user, with a home on a local disk."
            )
    port = free_port()
    command = [*prefix, str(programs / "postgres"), "-D", str(data)]
    command += ["-h", "127.0.0.1", "-p", str(port), "-k", ""]
    log = folder / "postgresql.log"
    # SIGINT is its fast, clean shutdown.
    supervisor.add(Service("PostgreSQL", command, {"cwd": "/", **user}, signal.SIGINT, log))
    return f"postgresql://coach:{password.read_text()}@127.0.0.1:{port}/postgres"


def _drop_root(cluster: Path) -> tuple[list[str], dict[str, Any]]:
    """Return a command's prefix and Popen's options for PostgreSQL, which will not run as root."""
    if os.geteuid() != 0:
        return [], {}
    users = {user.pw_name: user for user in pwd.getpwall()}
    user = users.get("postgres") or users["nobody"]
    if all(parent.stat().st_mode & 0o001 for parent in cluster.resolve().parents):
        return [], {"user": user.pw_uid, "group": user.pw_gid, "extra_groups": []}
    return ["unshare", f"--map-user={user.pw_uid}"], {}  # That user could not reach the folder.


def _start_redis(supervisor: Supervisor, folder: Path) -> str:
    """Start Redis and return its URL. It saves nothing, since the runs stop with the fleet."""
    password = secrets.token_hex(16)
    port = free_port()
    settings = folder / "redis.conf"
    _write_secret(settings, f'bind 127.0.0.1\nport {port}\nrequirepass {password}\nsave ""\n')
    command = [find_program("redis-server"), str(settings)]
    supervisor.add(Service("Redis", command, {"cwd": folder}, log=folder / "redis.log"))
    return f"redis://:{password}@127.0.0.1:{port}/0"


def _require_announced(services: Services) -> None:
    if not is_announced(services):
        raise SetupError("The UI did not start in time. Start the fleet again.")


def _write_secret(path: Path, text: str) -> None:
    path.unlink(missing_ok=True)
    path.touch(0o600)
    path.write_text(text)
