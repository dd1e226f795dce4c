"""Builds, finds, pins and publishes trainer images."""

import json
import os
import shlex
import shutil
import tempfile
from dataclasses import dataclass
from pathlib import Path

from coach_pipeline.contract.events import Listener, Notice
from coach_pipeline.contract.job import BaseWeights
from coach_pipeline.locks import holding, is_held
from coach_pipeline.recipes.base import AnyRecipe
from coach_pipeline.training import sources
from coach_pipeline.training.base_weights import base_files
from coach_pipeline.training.podman import follow, podman, require_working
from coach_runtime.errors import SetupError

PUBLIC_BASE = "docker.io/library/python:3.11-slim-bookworm"
LOCAL_BASE = "localhost/coach-base:bookworm"
BAKED_FOLDER = "/opt/coach/base"
_BASE_LABEL = "coach.base"
_CONTRACT_LABEL = "coach.contract"
_SETTINGS = "/run/coach-build"  # install.sh reads `env` there.


@dataclass(frozen=True)
class Image:
    reference: str
    id: str  # The same wherever the image is copied to; a registry's digest is not.
    digest: str
    labels: dict[str, str]

    @property
    def baked_base(self) -> BaseWeights | None:
        label = self.labels.get(_BASE_LABEL)
        return BaseWeights.model_validate_json(label) if label else None


def ensure(recipe: AnyRecipe, variant: str, pinned: str | None, emit: Listener) -> Image:
    """Return the pinned image, pulled if absent, or else the current one, built if absent."""
    require_working()
    reference = pinned or image_tag(recipe, variant)
    if pinned and not exists(pinned):
        emit(Notice(message=f"Pulling {pinned}."))
        fix = "Check the `image` setting and `podman login`."
        follow(["podman", "pull", pinned], f"Could not pull the pinned image {pinned}. {fix}", emit)
    elif not exists(reference):
        _build_once(recipe, variant, emit)
    return inspect(reference)


def image_tag(recipe: AnyRecipe, variant: str) -> str:
    """Name the image for its sources, so that an outdated one is simply missing."""
    content = sources.source_sha256(recipe.image.context)
    return f"localhost/coach-{recipe.name}:{variant}-{content[:12]}"


def exists(image: str) -> bool:
    return podman("image", "exists", image).returncode == 0


def inspect(reference: str) -> Image:
    result = podman("image", "inspect", reference)
    if result.returncode:
        raise SetupError(f"The image {reference} is not here. Run `coach image build`.")
    facts = json.loads(result.stdout)[0]
    digest = reference.partition("@")[2] or facts["Digest"]
    return Image(reference, facts["Id"], digest, facts.get("Labels") or {})


def require_contract(image: Image) -> None:
    """Raise unless the image says that it understands this release's jobs."""
    if _CONTRACT_LABEL not in image.labels:
        raise SetupError(
            f"The image {image.reference} has no label {_CONTRACT_LABEL}, so it is from coach's "
            "first release or is not a trainer. Unset `image`, or pin what `coach image push` "
            f"prints. An image on a base of your own needs `LABEL {_CONTRACT_LABEL}=2`."
        )


def bake(image: Image, base: BaseWeights, emit: Listener) -> Image:
    """Build an image with the weights inside, for machines that cannot fetch them."""
    tag = f"{image.reference}-baked-{base.sha256[:8]}"
    if not exists(tag):
        with tempfile.TemporaryDirectory() as folder:
            Path(folder, "base").mkdir()
            for path in base_files(Path(str(base.folder))):
                shutil.copyfile(path, Path(folder, "base", path.name))
            Path(folder, "Containerfile").write_text(f"FROM {image.id}\nCOPY base {BAKED_FOLDER}\n")
            label = base.model_copy(update={"folder": None}).model_dump_json()
            build_folder(Path(folder), tag, emit, f"--label={_BASE_LABEL}={label}")
    return inspect(tag)


def push(image: Image, destination: str, emit: Listener) -> str:
    """Push the image, and return the reference that pins what was pushed."""
    with tempfile.TemporaryDirectory() as folder:
        digest_file = Path(folder, "digest")
        follow(
            ["podman", "push", f"--digestfile={digest_file}", image.id, f"docker://{destination}"],
            f"Could not push to {destination}. Check the name and `podman login`.",
            emit,
        )
        digest = digest_file.read_text().strip()
    registry, slash, name = destination.rpartition("/")
    return f"{registry}{slash}{name.partition(':')[0]}@{digest}"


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


def _build_once(recipe: AnyRecipe, variant: str, emit: Listener) -> None:
    # A second build of a tag would change its digest under the first one's run.
    lock = Path(tempfile.gettempdir(), f"coach-build-{os.getuid()}.lock")
    if is_held(lock):
        emit(Notice(message="Waiting for another build of the image."))
    with holding(lock):
        if not exists(image_tag(recipe, variant)):
            _build(recipe, variant, emit)


def _build(recipe: AnyRecipe, variant: str, emit: Listener) -> None:
    tag = image_tag(recipe, variant)
    emit(Notice(message=f"Building {tag}. The first build takes a few minutes."))
    base = _find_base(emit)
    shared = f"localhost/coach-trainer:{variant}-{sources.source_sha256()[:12]}"
    with tempfile.TemporaryDirectory() as folder:
        for name, source in sources.build_context().items():
            Path(folder, name).parent.mkdir(parents=True, exist_ok=True)
            Path(folder, name).write_bytes(source.read_bytes())
            Path(folder, name).chmod(0o644)
        options = [f"--build-arg=BASE_IMAGE={base}", f"--build-arg=VARIANT={variant}"]
        if recipe.image.context:
            build_folder(Path(folder), shared, emit, *options)
            build_folder(recipe.image.context, tag, emit, f"--build-arg=COACH_IMAGE={shared}")
        else:
            build_folder(Path(folder), tag, emit, f"--label=coach.recipe={recipe.name}", *options)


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
