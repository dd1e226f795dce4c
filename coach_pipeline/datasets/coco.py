"""The contents of one COCO annotation file."""

import json
from pathlib import Path
from typing import Annotated, Any

from pydantic import AfterValidator, BaseModel, ConfigDict, Field, ValidationError
from pydantic.dataclasses import dataclass

from coach_pipeline.contract.labels import Id
from coach_pipeline.datasets.problems import Problems

_CONFIG = ConfigDict(allow_inf_nan=False, coerce_numbers_to_str=True)
_MOST_FAULTS = 20


def id_key(id_: Id) -> str:
    """Some tools write an id as 7 in one place and as "7" in another."""
    return str(id_)


def _storable(text: Any) -> Any:
    str(text).encode()  # Fails on a lone surrogate, which JSON can spell and UTF-8 cannot.
    return text


Text = Annotated[str, Field(min_length=1), AfterValidator(_storable)]
CocoId = Annotated[Id, AfterValidator(_storable)]


@dataclass(config=_CONFIG, slots=True)
class CocoCategory:
    id: CocoId
    name: Text
    supercategory: str | None = None


@dataclass(config=_CONFIG, slots=True)
class CocoImage:
    id: CocoId
    file_name: Text
    width: int | None = None
    height: int | None = None


@dataclass(config=_CONFIG, slots=True)
class CocoAnnotation:
    image_id: CocoId
    category_id: CocoId
    bbox: tuple[float, float, float, float]
    iscrowd: bool | None = False
    segmentation: Any = None


class CocoFile(BaseModel):
    images: list[CocoImage]
    categories: list[CocoCategory]
    annotations: list[CocoAnnotation] = Field(default_factory=list)


def read_coco(path: Path, problems: Problems) -> CocoFile | None:
    fix = "Mend it or export the dataset again."
    try:
        coco = CocoFile.model_validate(json.loads(path.read_bytes()))  # Any UTF, with a BOM or not.
    except OSError as error:
        problems.error("unreadable-annotations", path, f"{error.strerror}. {fix}")
    except ValidationError as error:
        for fault in error.errors()[:_MOST_FAULTS]:
            where = "".join(f"[{p}]" if isinstance(p, int) else f".{p}" for p in fault["loc"])
            problems.error(
                "not-coco",
                path,
                f"This is not COCO at {where[1:] or 'the top'}: {fault['msg']}. {fix}",
            )
    except (ValueError, RecursionError) as error:
        problems.error("broken-json", path, f"This is not valid JSON: {error}. {fix}")
    else:
        return coco if _references_hold(coco, path, problems) else None
    return None


def _references_hold(coco: CocoFile, path: Path, problems: Problems) -> bool:
    before = len(problems)
    for kind, ids, references in (
        ("image", [i.id for i in coco.images], [a.image_id for a in coco.annotations]),
        ("category", [c.id for c in coco.categories], [a.category_id for a in coco.annotations]),
    ):
        known: set[str] = set()
        for key in map(id_key, ids):
            if key in known:
                problems.error(
                    "duplicate-id",
                    path,
                    f"More than one {kind} has the id {key}. Give each its own.",
                )
            known.add(key)
        if unknown := [key for key in map(id_key, references) if key not in known]:
            problems.error(
                f"unknown-{kind}",
                path,
                f"{len(unknown)} annotation(s) refer to an unlisted {kind}, such as id "
                f"{unknown[0]}. List it or remove them.",
            )
    return len(problems) == before
