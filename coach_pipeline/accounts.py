"""Who did something."""

import os
import pwd
import socket


def user_name() -> str:
    """Return the account's own name, since anyone can set $USER."""
    try:
        name = pwd.getpwuid(os.getuid()).pw_name
    except KeyError:
        name = str(os.getuid())
    return f"{name}@{socket.gethostname()}"
