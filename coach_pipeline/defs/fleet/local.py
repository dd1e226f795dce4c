"""A whole fleet on this machine and on loopback: `coach fleet`."""

import os
import secrets
import signal
import sys
from collections.abc import Callable
from contextlib import suppress
from pathlib import Path

from coach_pipeline.defs.fleet import servers
from coach_pipeline.defs.fleet.membership import is_announced
from coach_pipeline.defs.fleet.services import POSTGRES, REDIS, Services, local_variables
from coach_pipeline.defs.processes import free_port
from coach_pipeline.defs.supervisor import Service, Supervisor
from coach_pipeline.home.layout import Home
from coach_runtime.errors import SetupError
from coach_runtime.models.devices import usable_cores


def run_fleet(
    home: Home, port: int, workers: int, gpus: list[int], say: Callable[[str], None]
) -> None:
    """Until KeyboardInterrupt."""
    folder = local_variables(home).parent
    folder.mkdir(parents=True, exist_ok=True)
    coach = [sys.executable, "-P", "-m", "coach_pipeline"]
    with Supervisor() as parts, suppress(KeyboardInterrupt):
        services = _start_services(parts, folder)
        variables = {POSTGRES: services.postgres, REDIS: services.redis}
        lines = "".join(f"{name}={value}\n" for name, value in variables.items())
        servers.write_secret(local_variables(home), lines)
        parts.callback(local_variables(home).unlink, missing_ok=True)
        environment = os.environ | variables | {"COACH_HOME": str(home.folder), "DAGSTER_HOME": ""}
        options = {"env": environment}
        command = [*coach, "ui", f"--port={port}"]
        parts.start(Service("The UI", command, options=options, log=folder / "ui.log"))
        parts.wait_until(lambda: _require_announced(services))
        options = {"env": {"OMP_NUM_THREADS": str(max(usable_cores() // workers, 1))} | environment}
        for number in range(workers):
            name = f"worker-{number + 1}"
            command = [*coach, "worker", "--queue=gpu", "--queue=cpu", f"--name={name}"]
            if gpus:
                command += [f"--gpu={gpu}" for gpu in gpus[number % len(gpus) :: workers]]
            parts.start(Service(name, command, options=options, log=folder / f"{name}.log"))
        say(f"PostgreSQL, Redis and {workers} worker(s) have started. Their logs are in {folder}.")
        say(f"Drop datasets into {home.datasets}. The UI will be at http://127.0.0.1:{port}")
        parts.keep_running(say)
    say("The fleet has stopped. A run that was cut short goes on at the next start.")


def _require_announced(services: Services) -> None:
    if not is_announced(services):
        raise SetupError("The UI did not start in time. Start the fleet again.")


def _start_services(parts: Supervisor, folder: Path) -> Services:
    redis_server, postgres = servers.find_program("redis-server"), servers.Postgres(folder)
    password, port = postgres.prepare(), free_port()
    # SIGINT is its fast, clean shutdown.
    log = folder / "postgresql.log"
    parts.start(
        Service("PostgreSQL", postgres.command(port), signal.SIGINT, postgres.identity, log)
    )
    postgres_url = f"postgresql://coach:{password}@127.0.0.1:{port}/postgres"

    # Nothing in it outlasts the runs, which stop with the fleet.
    password, port, settings = secrets.token_hex(16), free_port(), folder / "redis.conf"
    servers.write_secret(
        settings, f'bind 127.0.0.1\nport {port}\nrequirepass {password}\nsave ""\n'
    )
    command = [redis_server, str(settings)]
    parts.start(Service("Redis", command, options={"cwd": folder}, log=folder / "redis.log"))
    services = Services(postgres_url, f"redis://:{password}@127.0.0.1:{port}/0")
    parts.wait_until(services.check_postgres)
    parts.wait_until(services.check_redis)
    return services
