"""Finds, pins and publishes trainer images."""

import json
import shutil
import tempfile
from dataclasses import dataclass
from pathlib import Path

from coach_pipeline.contract.errors import SetupError
from coach_pipeline.contract.events import Listener, Notice
from coach_pipeline.contract.job import BaseWeights
from coach_pipeline.execution.base_weights import base_files
from coach_pipeline.execution.image_build import build, build_folder, exists, image_tag
from coach_pipeline.execution.podman import follow, podman, require_working
from coach_pipeline.recipes.base import AnyRecipe

BAKED_FOLDER = "/opt/coach/base"
_BASE_LABEL = "coach.base"
_CONTRACT_LABEL = "coach.contract"


@dataclass(frozen=True)
class Image:
    reference: str
    id: str  # The same wherever the image is copied to; a registry's digest is not.
    digest: str
    baked_base: BaseWeights | None
    is_first_release: bool


def inspect(reference: str) -> Image:
    result = podman("image", "inspect", reference)
    if result.returncode:
        raise SetupError(f"The image {reference} is not here. Run `coach image build`.")
    facts = json.loads(result.stdout)[0]
    digest = reference.partition("@")[2] or facts["Digest"]
    labels = facts.get("Labels") or {}
    baked = BaseWeights.model_validate_json(labels[_BASE_LABEL]) if _BASE_LABEL in labels else None
    return Image(reference, facts["Id"], digest, baked, _CONTRACT_LABEL not in labels)


def ensure(recipe: AnyRecipe, variant: str, pinned: str | None, emit: Listener) -> Image:
    """The pinned image, pulled if absent, or else the current one, built if absent."""
    require_working()
    reference = pinned or image_tag(recipe, variant)
    if not exists(reference):
        if pinned:
            emit(Notice(message=f"Pulling {pinned}."))
            follow(
                ["podman", "pull", pinned],
                f"Could not pull the pinned image {pinned}. Check the `image` setting and "
                "`podman login`.",
                emit,
            )
        else:
            build(recipe, variant, emit)
    return inspect(reference)


def bake(image: Image, base: BaseWeights, emit: Listener) -> Image:
    """An image with the weights inside, for machines that cannot fetch them."""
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
    """Returns the reference that pins what was pushed."""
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
