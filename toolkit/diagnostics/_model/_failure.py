"""The gist of a crash."""

from dataclasses import dataclass


@dataclass(frozen=True)
class Failure:
    """An exception and the frame that raised it, which is a worker's if there was one."""

    type: str
    message: str
    file: str
    function: str
    line: int
    statement: str
