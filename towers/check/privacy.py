"""Takes what names a person or a machine out of an error's text."""

import contextlib
import getpass
import os
import re
import socket

_FOLDERS = re.compile(r"(?<![\w.])~?/(?:[\w.@+~-]+/)+")  # A device's name has colons, and so is kept.
_GPU_UUID = re.compile(r"\b(GPU|MIG)-[0-9a-f]{8}[0-9a-f-]*")
_ADDRESS = re.compile(r"\b\d{1,3}(?:\.\d{1,3}){3}\b")


def anonymous(text: str) -> str:
    """Without folders, the user's name, the host's name, IPv4 addresses or GPUs' UUIDs."""
    if home := os.path.expanduser("~").rstrip("/"):  # noqa: PTH111  # Path.home raises where there is none.
        text = re.sub(rf"{re.escape(home)}(?![\w-])", "~", text)
    text = _ADDRESS.sub("<address>", _GPU_UUID.sub(r"\1-<uuid>", _FOLDERS.sub(".../", text)))
    host = socket.gethostname()
    names = {host: "<host>", host.partition(".")[0]: "<host>"}
    with contextlib.suppress(KeyError, OSError):  # A container's user may have no name.
        names[getpass.getuser()] = "<user>"
    for name in sorted(filter(None, names), key=len, reverse=True):
        text = re.sub(rf"(?<![a-z0-9<]){re.escape(name)}(?![a-z0-9])", names[name], text, flags=re.IGNORECASE)
    return text
