"""Where PostgreSQL and Redis are, whether they answer, and the queues of steps."""

import os
from contextlib import AbstractContextManager, closing
from dataclasses import dataclass, field
from importlib.util import find_spec
from pathlib import Path
from typing import Any, Self
from urllib.parse import urlsplit

from coach_pipeline.home.layout import Home
from coach_pipeline.locks import holding, is_held
from coach_runtime.errors import SetupError

GPU, CPU = "gpu", "cpu"
DEFAULT = "dagster"  # Of a step that names none, such as another project's. It counts as `cpu`.
WORKER_VARIABLE = "COACH_WORKER"

ON_CPU = {"dagster-celery/queue": CPU}
ON_GPU = {"dagster-celery/queue": GPU}
# Redis serves low numbers first. So runs that have begun finish before more are trained.
ON_GPU_LAST = {**ON_GPU, "dagster-celery/priority": "9"}
POSTGRES, REDIS = "COACH_POSTGRES_URL", "COACH_REDIS_URL"
_EXAMPLES = {
    POSTGRES: "postgresql://USER:PASSWORD@HOST:5432/coach",
    REDIS: "redis://:PASSWORD@HOST:6379/0",
}
_SCHEMES = {POSTGRES: ("postgresql", "postgres"), REDIS: ("redis", "rediss")}
_ANSWER_SECONDS = 3


def worker_name() -> str | None:
    """Return the name of the worker that this process belongs to, if any."""
    return os.environ.get(WORKER_VARIABLE)


def is_fleet() -> bool:
    return any(map(os.environ.get, _EXAMPLES))


def require_extra() -> None:
    if not all(map(find_spec, ("dagster_celery", "dagster_postgres", "redis"))):
        raise SetupError("A fleet needs coach's `fleet` extra. Install coach again with [fleet].")


@dataclass(frozen=True)
class Services:
    postgres: str = field(repr=False)
    redis: str = field(repr=False)

    @classmethod
    def from_environment(cls) -> Self:
        require_extra()
        return cls(_url(POSTGRES), _url(REDIS))

    def check_postgres(self) -> str:
        import psycopg2

        try:
            psycopg2.connect(self.postgres, connect_timeout=_ANSWER_SECONDS).close()
        except psycopg2.Error as error:
            raise _unreachable("PostgreSQL", POSTGRES, self.postgres, error) from None
        return f"{_address(self.postgres)} answers."

    def check_redis(self) -> str:
        self.ask_redis("PING")
        return f"{_address(self.redis)} answers."

    def ask_redis(self, *command: str) -> Any:
        import redis
        from redis.backoff import NoBackoff
        from redis.retry import Retry

        timeouts = dict.fromkeys(("socket_connect_timeout", "socket_timeout"), _ANSWER_SECONDS)
        try:
            client = redis.Redis.from_url(self.redis, retry=Retry(NoBackoff(), 0), **timeouts)
            with closing(client):
                return client.execute_command(*command)  # type: ignore[no-untyped-call]
        except (redis.RedisError, ValueError, TypeError) as error:
            raise _unreachable("Redis", REDIS, self.redis, error) from None


def find_services(home: Home) -> Services | None:
    """Return those that the environment names, or those of a `coach fleet` on this home."""
    if not is_fleet() and is_held(_lock(home)):
        try:
            lines = local_variables(home).read_text().splitlines()
        except OSError:
            raise SetupError(
                f"A fleet is at work on {home.folder}. Set {POSTGRES} and {REDIS} as it has them."
            ) from None
        # For Dagster, and for the processes that this one starts.
        os.environ.update(line.partition("=")[::2] for line in lines)
    return Services.from_environment() if is_fleet() else None


def reach_services(home: Home) -> Services | None:
    """Find the services, if there is a fleet, and check that they answer."""
    if services := find_services(home):
        services.check_postgres()
        services.check_redis()
    return services


def local_variables(home: Home) -> Path:
    return home.fleet / "local" / "environment"


def serving(home: Home) -> AbstractContextManager[None]:
    """Hold the lock that stops a command without the services from running beside the fleet."""
    return holding(_lock(home))


def _lock(home: Home) -> Path:
    return home.fleet / "serving.lock"


def _url(variable: str) -> str:
    url = os.environ.get(variable, "")
    try:
        parts = urlsplit(url)
        is_valid = parts.scheme in _SCHEMES[variable] and parts.port != 0 and "@" not in parts.path
    except ValueError:
        is_valid = False
    if not is_valid:
        raise SetupError(
            f"{variable} is {'not a usable URL' if url else 'not set'}, and a fleet needs it. Give "
            f"it as {_EXAMPLES[variable]}, with any special character in the password as %XX."
        )
    if url.startswith("postgres:"):  # SQLAlchemy knows only the longer name.
        url = os.environ[variable] = f"postgresql{url.removeprefix('postgres')}"
    return url


def _address(url: str) -> str:
    return urlsplit(url).netloc.rpartition("@")[2] or "its socket"


def _unreachable(service: str, variable: str, url: str, error: Exception) -> SetupError:
    reason = str(error).strip().partition("\n")[0].rpartition("failed: ")[2].removesuffix(".")
    if password := urlsplit(url).password:
        reason = reason.replace(password, "...")
    return SetupError(
        f"Cannot use {service} at {_address(url)}: {reason}. Start it, or fix {variable}."
    )
