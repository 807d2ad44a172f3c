"""Objects on a server, through fsspec."""

from pathlib import Path
from typing import Any, NamedTuple

from toolkit._extras import require
from toolkit.datasets._bytes._paths import no_such_file


class Object(NamedTuple):
    size: int | None
    version: str
    is_folder: bool


def describe(url: str, *, dataset: str | None) -> Object:
    system, path = _connect(url)
    try:
        info = system.info(path)
    except FileNotFoundError:
        raise no_such_file(url, dataset=dataset) from None
    return Object(info["size"], str(info.get("ETag")), info["type"] == "directory")


def download(url: str, expected: Object, target: Path, *, dataset: str | None) -> None:
    system, path = _connect(url)
    system.get_file(path, str(target))


def matching(pattern: str, *, dataset: str | None) -> list[str]:
    system, path = _connect(pattern)
    return [system.unstrip_protocol(name) for name in system.glob(path)]


def files_under(url: str, *, dataset: str | None) -> list[str]:
    system, path = _connect(url)
    return [system.unstrip_protocol(name) for name in system.find(path)]


def _connect(url: str) -> Any:
    return require("fsspec.core", purpose="Reading a URL").url_to_fs(url)
