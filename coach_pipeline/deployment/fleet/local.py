"""A whole fleet on this machine and on loopback: `coach fleet`."""

import os
import secrets
import signal
import subprocess
import sys
import time
from collections.abc import Callable
from contextlib import ExitStack, suppress
from pathlib import Path
from typing import Any

from coach_pipeline.contract.errors import SetupError
from coach_pipeline.deployment.fleet import servers
from coach_pipeline.deployment.fleet.membership import is_announced
from coach_pipeline.deployment.fleet.services import POSTGRES, REDIS, Services, local_variables
from coach_pipeline.deployment.processes import end_with_parent, free_port
from coach_pipeline.home.layout import Home
from coach_pipeline.runtime.devices import usable_cores

_START_SECONDS, _STOP_SECONDS = 90, 60
_UI = "The UI"


class _Parts(ExitStack):
    """Processes that stop in the reverse of the order in which they started."""

    def __init__(self, logs: Path) -> None:
        super().__init__()
        self._logs = logs
        self.running: dict[str, subprocess.Popen[bytes]] = {}

    def start(self, name: str, command: list[str], stop: int, **options: Any) -> None:
        with self.log(name).open("w") as log:
            self.running[name] = process = subprocess.Popen(
                command,
                stdin=subprocess.DEVNULL,
                stdout=log,
                stderr=log,
                start_new_session=True,
                preexec_fn=end_with_parent,
                **options,
            )
        self.callback(_stop, process, stop)

    def log(self, name: str) -> Path:
        return self._logs / f"{name.lower().removeprefix('the ')}.log"

    def stopped(self) -> list[str]:
        return [name for name, process in self.running.items() if process.poll() is not None]

    def failure(self, name: str) -> str:
        end = "\n".join(self.log(name).read_text(errors="replace").splitlines()[-5:])
        return f"{name} has stopped. {self.log(name)} ends with:\n{end}"

    def wait_until(self, check: Callable[[], object]) -> None:
        deadline = time.monotonic() + _START_SECONDS
        while not (stopped := self.stopped()):
            try:
                check()
                return
            except SetupError:
                if time.monotonic() > deadline:
                    raise
            time.sleep(0.2)
        raise SetupError(self.failure(stopped[0]))


def _stop(process: subprocess.Popen[bytes], number: int) -> None:
    process.send_signal(number)
    with suppress(subprocess.TimeoutExpired):
        process.wait(_STOP_SECONDS)
    process.kill()
    process.wait()


def run_fleet(
    home: Home, port: int, workers: int, gpus: list[int], say: Callable[[str], None]
) -> None:
    """Until KeyboardInterrupt."""
    folder = local_variables(home).parent
    folder.mkdir(parents=True, exist_ok=True)
    coach = [sys.executable, "-P", "-m", "coach_pipeline"]
    with _Parts(folder) as parts, suppress(KeyboardInterrupt):
        services = _start_services(parts, folder)
        variables = {POSTGRES: services.postgres, REDIS: services.redis}
        lines = "".join(f"{name}={value}\n" for name, value in variables.items())
        servers.write_secret(local_variables(home), lines)
        parts.callback(local_variables(home).unlink, missing_ok=True)
        environment = os.environ | variables | {"COACH_HOME": str(home.folder), "DAGSTER_HOME": ""}
        parts.start(_UI, [*coach, "ui", f"--port={port}"], signal.SIGTERM, env=environment)
        parts.wait_until(lambda: _require_announced(services))
        essential = set(parts.running)
        environment.setdefault("OMP_NUM_THREADS", str(max(usable_cores() // workers, 1)))
        for number in range(workers):
            name = f"worker-{number + 1}"
            command = [*coach, "worker", "--queue=gpu", "--queue=cpu", f"--name={name}"]
            if gpus:
                command += [f"--gpu={gpu}" for gpu in gpus[number % len(gpus) :: workers]]
            parts.start(name, command, signal.SIGTERM, env=environment)
        say(f"PostgreSQL, Redis and {workers} worker(s) have started. Their logs are in {folder}.")
        say(f"Drop datasets into {home.datasets}. The UI will be at http://127.0.0.1:{port}")
        while True:
            for name in parts.stopped():
                del parts.running[name]
                if name in essential or parts.running.keys() <= essential:
                    raise SetupError(parts.failure(name))
                say(parts.failure(name))
            time.sleep(0.5)
    say("The fleet has stopped. A run that was cut short goes on at the next start.")


def _require_announced(services: Services) -> None:
    if not is_announced(services):
        raise SetupError("The UI did not start in time. Start the fleet again.")


def _start_services(parts: _Parts, folder: Path) -> Services:
    redis_server, postgres = servers.find_program("redis-server"), servers.Postgres(folder)
    password, port = postgres.prepare(), free_port()
    # SIGINT is its fast, clean shutdown.
    parts.start("PostgreSQL", postgres.command(port), signal.SIGINT, **postgres.identity)
    postgres_url = f"postgresql://coach:{password}@127.0.0.1:{port}/postgres"

    # Nothing in it outlasts the runs, which stop with the fleet.
    password, port, settings = secrets.token_hex(16), free_port(), folder / "redis.conf"
    servers.write_secret(
        settings, f'bind 127.0.0.1\nport {port}\nrequirepass {password}\nsave ""\n'
    )
    parts.start("Redis", [redis_server, str(settings)], signal.SIGTERM, cwd=folder)
    services = Services(postgres_url, f"redis://:{password}@127.0.0.1:{port}/0")
    parts.wait_until(services.check_postgres)
    parts.wait_until(services.check_redis)
    return services
