"""The folders and files that systems and file servers leave among a user's own."""

# Deleted files, snapshots and thumbnails: of macOS, Windows, Linux, Synology, QNAP, Buffalo and
# NetApp. Names that a class of parts could have, such as trash, are not among them.
_FOLDERS = {
    *("__macosx", "network trash folder", "temporary items", "thevolumesettingsfolder"),
    *("$recycle.bin", "recycle bin", "recycler", "system volume information", "dfsrprivate"),
    *("lost+found", "__pycache__", "@eadir", "#recycle", "#snapshot", "@tmp", "@sharebin"),
    *("@recycle", "@recycle.bin", "@recently-snapshot", "@transcode", "@__thumb", "trashbox"),
    *("network recycle bin", "~snapshot", "~snapsht", "found.000"),
}
_FILES = {"thumbs.db", "ehthumbs.db", "desktop.ini", "icon\r"}


def is_clutter_folder(name: str) -> bool:
    return name.startswith(".") or name.lower() in _FOLDERS or name == "RECYCLED"


def is_clutter_file(name: str) -> bool:
    """Tell whether it is hidden, or a cache, an editor's backup or an office program's lock."""
    is_temporary = name.startswith((".", "~$")) or name.endswith((".cache", "~"))
    return is_temporary or name.lower() in _FILES
