"""Finding, in a replay, the operation that made a NaN from good inputs."""

from toolkit.replay._nan._finder import NanFinder
from toolkit.replay._nan._frames import users_frames
from toolkit.replay._nan._origin import NanOrigin

__all__ = ["NanFinder", "NanOrigin", "users_frames"]
