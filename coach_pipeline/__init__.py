"""coach turns a folder of labelled images into a scored ONNX model.

The names below are the public library. Each is imported on first use, so that importing coach
is quick and loads neither Dagster nor ONNX Runtime.
"""

from importlib import import_module
from typing import TYPE_CHECKING

if TYPE_CHECKING:
    from coach_pipeline._public import *  # noqa: F403
else:

    def __getattr__(name: str) -> object:
        # A submodule's name must fail here without loading the library.
        if name[:1].isupper() or name == "__all__":
            public = import_module("coach_pipeline._public")
            if name == "__all__" or name in public.__all__:
                return getattr(public, name)
        raise AttributeError(f"module 'coach_pipeline' has no attribute {name!r}")

    def __dir__() -> list[str]:
        return [*globals(), *__getattr__("__all__")]
