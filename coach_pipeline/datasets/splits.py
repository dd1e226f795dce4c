"""The names that people give to each split, in lower case."""

SPLIT_NAMES = {"train": ("train",), "valid": ("valid", "val", "validation"), "test": ("test",)}


def is_split_name(name: str) -> bool:
    return any(name.lower() in names for names in SPLIT_NAMES.values())
