"""The settings that say how a dataset's labels are read."""

import re
from fnmatch import translate
from typing import Annotated

from pydantic import Field, field_validator

from coach_pipeline.contract.params import Options
from coach_pipeline.datasets.index.listing import Stamp
from coach_pipeline.datasets.index.names import is_good_name
from coach_pipeline.datasets.index.tree import folded
from coach_pipeline.datasets.text import class_name


class DatasetOptions(Options):
    rename: dict[str, str] = Field(
        default_factory=dict,
        description="New names for classes, such as `scuff: scratch`. Equal names merge.",
    )
    ignore: list[str] = Field(
        default_factory=list, description="Classes to leave out, such as `[other]`."
    )
    good_classes: list[str] = Field(
        default_factory=list, description="Class folders of good parts, beside `ok` and its like."
    )
    faulty_classes: list[str] = Field(
        default_factory=list, description="Classes of faulty parts whose names leave it in doubt."
    )
    exclude: list[str] = Field(
        default_factory=list,
        description="Files and folders to pass over, such as `[backup, '*.log']`.",
    )
    drop_leaks: bool = Field(
        default=False, description="Leave out of train a picture that is also in valid."
    )
    valid_share: float = Field(
        default=0.2, gt=0, le=0.5, description="With no validation split, the share to hold out."
    )
    split_seed: int = Field(default=0, ge=0, description="Seeds that split.")
    bit_depth: Annotated[int, Field(ge=8, le=16)] | None = Field(
        default=None,
        description="The bits in use in 16-bit images, such as 12 for Mono12. By default, found.",
    )

    def new_name(self, name: str) -> str | None:
        """Return the class's final name, or None if it is left out."""
        new = self.rename.get(name, name)
        return None if name in self.ignore or new in self.ignore else new

    def is_good(self, name: str) -> bool:
        """Tell whether a class is one of good parts."""
        if self.says_verdict(name):
            return folded(name) not in map(folded, self.faulty_classes)
        return is_good_name(name)

    def says_verdict(self, name: str) -> bool:
        """Tell whether a setting calls that class good or faulty."""
        return folded(name) in map(folded, (*self.good_classes, *self.faulty_classes))

    def names(self, name: str) -> bool:
        """Tell whether any setting speaks of that name as a class."""
        return self.says_verdict(name) or name in self.rename or name in self.ignore

    def without_excluded(self, stamps: dict[str, Stamp]) -> dict[str, Stamp]:
        """Leave out the files that `exclude` names, or any of whose folders it names."""
        if not self.exclude:
            return stamps
        given = [folded(pattern).replace("\\", "/").strip("/") for pattern in self.exclude]
        # Only * and ? are special, since people put brackets in names.
        forms = (form.format(one) for one in given for form in ("{}", "*/{}", "{}/*", "*/{}/*"))
        is_excluded = re.compile("|".join(translate(f.replace("[", "[[]")) for f in forms)).match
        return {file: stamp for file, stamp in stamps.items() if not is_excluded(folded(file))}

    @field_validator("rename", mode="before")
    @classmethod
    def _as_the_readers_spell_them(cls, names: object) -> object:
        if isinstance(names, dict):
            return {class_name(old): class_name(new) for old, new in names.items()}
        return {} if names is None else names

    @field_validator("ignore", "good_classes", "faulty_classes", "exclude", mode="before")
    @classmethod
    def _accept_one_name(cls, names: object) -> object:
        listed = names if isinstance(names, list | tuple) else filter(None, [names])
        return list(map(class_name, listed))
