"""What a run was started from: the command, the packages and the git state."""

import os
import platform
import subprocess
import sys
import time
from pathlib import Path
from typing import Any

from toolkit._secrets import HIDDEN, hide_secrets, is_secret

_MAX_DIFF_BYTES = 10_000_000
_GIT_SECONDS = 20
# A shorter value, such as the `1` of `USE_API_KEY=1`, would match all over the place.
_MIN_SECRET_LENGTH = 8


def environment_secrets() -> list[str]:
    """Return the values of environment variables that hold credentials, longest first."""
    values = {
        value
        for name, value in os.environ.items()
        if len(value) >= _MIN_SECRET_LENGTH
        and (name.endswith(("_KEY", "_TOKEN")) or _is_secret(name, value))
        and not os.path.exists(value)
    }
    return sorted(values, key=len, reverse=True)


def _is_secret(name: str, value: str) -> bool:
    return is_secret(name, value) or hide_secrets(value) != value


def without_secrets(text: str) -> str:
    for secret in environment_secrets():
        text = text.replace(secret, HIDDEN)
    return text


def shown_argument(argument: str) -> str:
    """Return a command-line word, or a `KEY=VALUE`, as it may be recorded."""
    key, equals, value = argument.partition("=")
    if equals and is_secret(key.rpartition(".")[2], value):
        return f"{key}={HIDDEN}"
    return without_secrets(hide_secrets(argument))


def describe_process(code_folder: Path) -> dict[str, Any]:
    return {
        "command": [sys.executable, *map(shown_argument, sys.orig_argv[1:])],
        "cwd": os.getcwd(),
        "host": platform.node(),
        "pid": os.getpid(),
        "started": time.time(),
        "versions": {"python": platform.python_version(), **_package_versions()},
        "git": _git_state(code_folder),
    }


def uncommitted_diff(code_folder: Path) -> bytes:
    diff = _git(code_folder, "diff", "--no-ext-diff", "--no-textconv", "--no-color", "HEAD") or b""
    if len(diff) > _MAX_DIFF_BYTES:
        diff = diff[:_MAX_DIFF_BYTES] + b"\n# Cut: the diff has %d bytes.\n" % len(diff)
    return os.fsencode(without_secrets(os.fsdecode(diff)))


def _package_versions() -> dict[str, str]:
    # The folders' names hold both facts; `importlib.metadata` would parse every package's README.
    versions = {}
    for entry in reversed(sys.path):
        for info in Path(entry).glob("*.dist-info"):
            name, _, version = info.stem.rpartition("-")
            versions[name.lower().replace("_", "-")] = version
    return dict(sorted(versions.items()))


def _git_state(code_folder: Path) -> dict[str, Any] | None:
    head = _git(code_folder, "rev-parse", "HEAD", "--abbrev-ref", "HEAD")
    if head is None:
        return None
    commit, branch = os.fsdecode(head).split()
    changes = _git(code_folder, "status", "--porcelain", "--untracked-files=no")
    return {"commit": commit, "branch": branch, "dirty": bool(changes)}


def _git(folder: Path, *arguments: str) -> bytes | None:
    """Return git's answer; None without git, or outside a repository."""
    command = ["git", "--no-optional-locks", "-C", str(folder), *arguments]
    try:
        return subprocess.run(command, capture_output=True, check=True, timeout=_GIT_SECONDS).stdout
    except (OSError, subprocess.SubprocessError):
        return None
