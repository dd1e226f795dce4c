"""What kind of file system a folder is on."""

import os
import re
from contextlib import suppress
from pathlib import Path

MOUNT_TABLE = Path("/proc/self/mountinfo")
_NETWORK = re.compile(
    r"nfs4?|cifs|smb3|smbfs|ceph|lustre|gpfs|beegfs|9p|fuse\.(sshfs|glusterfs|rclone)"
)


def is_on_network(folder: Path) -> bool:
    """Tell whether it is on a share, on Linux or Windows."""
    if folder.resolve().drive.startswith("\\\\"):  # Resolving turns a mapped drive into this form.
        return True
    with suppress(OSError):
        mounts = [line.split() for line in MOUNT_TABLE.read_text(errors="replace").splitlines()]
        device = folder.stat().st_dev
        own = (fields for fields in mounts if fields[2] == f"{os.major(device)}:{os.minor(device)}")
        return any(_NETWORK.fullmatch(fields[fields.index("-") + 1]) for fields in own)
    return False


def mount_point(folder: Path) -> Path:
    """Return the nearest folder, this one or one above it, where a file system is mounted."""
    return next(filter(os.path.ismount, (folder, *folder.parents)), Path(folder.anchor))
