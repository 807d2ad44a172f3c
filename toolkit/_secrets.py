"""Recognising credentials, for everything that writes a user's values into a message or a file."""

import re

HIDDEN = "<hidden>"

_SECRET_NAME = re.compile(r"passw(or)?d|secret|api_?key|(^|_)(auth|access|hf)_token$", re.I)
_URL_PASSWORD = re.compile(r"(?<=://)([^/\s:@]*):[^/\s@]+(?=@)")


def is_secret_name(name: str) -> bool:
    """Tell whether a variable, argument or key of this name holds a credential."""
    return _SECRET_NAME.search(name) is not None


def hide_secrets(text: str) -> str:
    """Replace the credentials that can be recognised in free text."""
    return _URL_PASSWORD.sub(rf"\1:{HIDDEN}", text)
