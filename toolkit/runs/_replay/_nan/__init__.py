"""Finding, in a replay, the operation that made a NaN from good inputs."""

from toolkit.runs._replay._nan._finder import NanFinder
from toolkit.runs._replay._nan._origin import NanOrigin

__all__ = ["NanFinder", "NanOrigin"]
