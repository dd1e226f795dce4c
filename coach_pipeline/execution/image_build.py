"""Builds the trainer image."""

import fcntl
import os
import shlex
import shutil
import tempfile
from pathlib import Path

from coach_pipeline.contract.errors import SetupError
from coach_pipeline.contract.events import Listener, Notice
from coach_pipeline.execution import sources
from coach_pipeline.execution.podman import follow, podman
from coach_pipeline.recipes.base import AnyRecipe
from coach_pipeline.storage.locks import try_lock

PUBLIC_BASE = "docker.io/library/python:3.11-slim-bookworm"
LOCAL_BASE = "localhost/coach-base:bookworm"
_SETTINGS = "/run/coach-build"  # install.sh reads `env` there.


def image_tag(recipe: AnyRecipe, variant: str) -> str:
    """Named for its sources, so an outdated image is simply a missing one."""
    content = sources.source_sha256(recipe.image.context)
    return f"localhost/coach-{recipe.name}:{variant}-{content[:12]}"


def exists(image: str) -> bool:
    return podman("image", "exists", image).returncode == 0


def build(recipe: AnyRecipe, variant: str, emit: Listener) -> None:
    """One at a time: a second build of a tag would change its digest under the first one's run."""
    with Path(tempfile.gettempdir(), f"coach-build-{os.getuid()}.lock").open("a") as lock:
        if not try_lock(lock):
            emit(Notice(message="Waiting for another build of the image."))
            fcntl.flock(lock, fcntl.LOCK_EX)
        if not exists(image_tag(recipe, variant)):
            _build(recipe, variant, emit)


def _build(recipe: AnyRecipe, variant: str, emit: Listener) -> None:
    tag, extension = image_tag(recipe, variant), recipe.image.context
    emit(Notice(message=f"Building {tag}. The first build takes a few minutes."))
    base = _find_base(emit)
    shared = f"localhost/coach-trainer:{variant}-{sources.source_sha256()[:12]}"
    with tempfile.TemporaryDirectory() as folder:
        for name, source in sources.build_context().items():
            Path(folder, name).parent.mkdir(parents=True, exist_ok=True)
            Path(folder, name).write_bytes(source.read_bytes())
            Path(folder, name).chmod(0o644)
        build_folder(
            Path(folder),
            shared if extension else tag,
            emit,
            *([] if extension else [f"--label=coach.recipe={recipe.name}"]),
            f"--build-arg=BASE_IMAGE={base}",
            f"--build-arg=VARIANT={variant}",
        )
    if extension:
        build_folder(extension, tag, emit, f"--build-arg=COACH_IMAGE={shared}")


def build_folder(context: Path, tag: str, emit: Listener, *options: str) -> None:
    with tempfile.TemporaryDirectory() as settings:
        # The host's network, since a proxy or mirror may be reachable only from there.
        command = ["podman", "build", "--layers", "--force-rm", "--network=host", f"--tag={tag}"]
        command += ["--security-opt=label=disable", *_package_settings(Path(settings)), *options]
        follow(
            [*command, str(context.absolute())],
            f"Could not build {tag}. Behind a proxy, see 'Closed networks' in docs/operating.md.",
            emit,
        )


def _package_settings(folder: Path) -> list[str]:
    """Lend the build the host's certificates, index and wheels, and leave none in the image."""
    variables: dict[str, str] = {}
    volumes = [f"--volume={folder}:{_SETTINGS}:ro"]
    certificates = os.environ.get("SSL_CERT_FILE") or os.environ.get("PIP_CERT")
    if certificates and Path(certificates).is_file():
        shutil.copyfile(certificates, folder / "certificates.pem")
        variables |= dict.fromkeys(("SSL_CERT_FILE", "PIP_CERT"), f"{_SETTINGS}/certificates.pem")
    if index := os.environ.get("PIP_INDEX_URL"):
        variables |= dict.fromkeys(("PIP_INDEX_URL", "UV_DEFAULT_INDEX"), index)
    links = []
    for number, link in enumerate(os.environ.get("PIP_FIND_LINKS", "").split()):
        if Path(link).is_dir():
            links.append(f"/run/coach-wheels-{number}")
            volumes.append(f"--volume={Path(link).resolve()}:{links[-1]}:ro")
        elif link.startswith(("http://", "https://")):
            links.append(link)
    if links:
        variables |= {"PIP_FIND_LINKS": " ".join(links), "UV_FIND_LINKS": ",".join(links)}
    exports = (f"export {name}={shlex.quote(value)}\n" for name, value in variables.items())
    (folder / "env").write_text("".join(exports))
    return volumes


def _find_base(emit: Listener) -> str:
    if chosen := os.environ.get("COACH_BASE_IMAGE"):
        return chosen
    for image in (PUBLIC_BASE, LOCAL_BASE):
        if exists(image):
            return image
    try:
        follow(
            ["podman", "pull", PUBLIC_BASE],
            f"Could not pull {PUBLIC_BASE}. Set COACH_BASE_IMAGE to an image with Python 3.11, or "
            "install mmdebstrap so that coach can make one from Debian's packages.",
            emit,
        )
    except SetupError:
        if not shutil.which("mmdebstrap"):
            raise
    else:
        return PUBLIC_BASE
    emit(Notice(message=f"Could not pull {PUBLIC_BASE}, so making a base from Debian's packages."))
    with tempfile.TemporaryDirectory() as folder:
        archive = f"{folder}/base.tar"
        failure = "Could not make a base image. Set COACH_BASE_IMAGE."
        packages = "--include=python3,python3-venv,ca-certificates,g++,python3-dev"
        follow(["mmdebstrap", "--variant=apt", packages, "bookworm", archive], failure, emit)
        follow(["podman", "import", archive, LOCAL_BASE], failure, emit)
    return LOCAL_BASE
