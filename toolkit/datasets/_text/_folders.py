"""Files in a folder that is here or at a URL."""

import os
from pathlib import Path

from toolkit.datasets._base._adapters import with_plain_paths
from toolkit.datasets._bytes import FilePath, is_url


def inside(folder: FilePath, *names: str) -> FilePath:
    """Join names to a folder. The result is a `Path`, unless that would break a URL."""
    folder = with_plain_paths(folder)
    return os.path.join(folder, *names) if is_url(folder) else Path(folder, *names).expanduser()
