"""Objects on a server, through fsspec."""

import os
import threading
from pathlib import Path
from typing import Any, NamedTuple

from toolkit._errors import ToolkitImportError, ToolkitValueError
from toolkit._extras import require
from toolkit.datasets._base._errors import DataError
from toolkit.datasets._bytes._paths import is_web_url, shown
from toolkit.datasets._bytes._retrying import retrying

_CLIENTS = {
    "s3": "s3fs",
    "gs": "gcsfs",
    "hf": "huggingface_hub",
    "http": "aiohttp",
    "https": "aiohttp",
}
# What the file systems call an object's version, the most telling first.
_VERSIONS = ("ETag", "generation", "blob_id", "etag", "Last-Modified", "mtime", "created")
_SETTINGS = ("AWS_", "GOOGLE_", "STORAGE_", "HF_")
# Stands in where a server tells no version, so that no later program trusts the cached copy.
_ONLY_THIS_PROGRAM = f"unknown-{os.urandom(8).hex()}"

# A forked process makes its own clients. It keeps its parent's too, since closing them would hang.
_clients: dict[tuple[Any, ...], Any] = {}


class Object(NamedTuple):
    """What a server says about a URL."""

    size: int | None
    version: str
    is_folder: bool


def describe(url: str, *, dataset: str | None) -> Object:
    """Ask the server, never a remembered listing."""
    return retrying(lambda: _describe(url), url, dataset=dataset)


def download(url: str, expected: Object, target: Path, *, dataset: str | None) -> None:
    """Copy an object, whole and in the expected version."""

    def attempt() -> None:
        system, path = _connect(url)
        system.get_file(path, str(target))
        now = _describe(url)
        versioned = now.version != _ONLY_THIS_PROGRAM
        if now.size != expected.size or (versioned and now.version != expected.version):
            raise DataError(
                "the object was replaced after the dataset was built. A dataset's files must not "
                "change while it is in use: restore it, or build the dataset again.",
                dataset=dataset,
                file=shown(url),
            )
        if expected.size not in (None, arrived := target.stat().st_size):
            raise ConnectionError(f"{arrived} of {expected.size} bytes arrived")

    retrying(attempt, url, dataset=dataset)


def matching(pattern: str, *, dataset: str | None) -> list[str]:
    """Return the URLs of the objects that match a pattern."""
    return _listed("glob", pattern, dataset)


def files_under(url: str, *, dataset: str | None) -> list[str]:
    """Return the URLs of the objects at any depth of a folder."""
    return _listed("find", url, dataset)


def _listed(method: str, url: str, dataset: str | None) -> list[str]:
    def attempt() -> list[str]:
        system, path = _connect(url)
        system.invalidate_cache()
        found = getattr(system, method)(path, detail=True)
        scheme = url.partition(":")[0]
        names = (name for name, info in found.items() if info["type"] != "directory")
        return [f"{scheme}://{name}" for name in names if not name.endswith("/")]

    return retrying(attempt, url, dataset=dataset)


def _describe(url: str) -> Object:
    system, path = _connect(url)
    system.invalidate_cache(path)
    info = system.info(path)
    version = next((str(info[name]) for name in _VERSIONS if info.get(name)), _ONLY_THIS_PROGRAM)
    return Object(info.get("size"), version, info["type"] == "directory")


def _connect(url: str) -> tuple[Any, str]:
    """Return this process's client for a URL, and the path that it takes."""
    scheme, _, rest = url.partition("://")
    scheme, signed = scheme.lower(), is_web_url(url) and "?" in url
    url = f"{scheme}://{rest}"
    settings = sorted(item for item in os.environ.copy().items() if item[0].startswith(_SETTINGS))
    # The Hub's client keeps listings in a dict that threads cannot share.
    thread = threading.get_ident() if scheme == "hf" else None
    host = None if scheme in _CLIENTS else rest.partition("/")[0]  # Such as sftp's.
    key = (os.getpid(), thread, scheme, host, signed, *settings)
    if key not in _clients:
        _clients.setdefault(key, _new_client(url, scheme, signed))
    return _clients[key], url


def _new_client(url: str, scheme: str, signed: bool) -> Any:
    purpose = f"Reading {shown(url)!r}"
    fsspec = require("fsspec", purpose=purpose)
    library = require(_CLIENTS[scheme], purpose=purpose) if scheme in _CLIENTS else None
    options: dict[str, Any] = {}
    if library and is_web_url(url):
        # By default aiohttp ignores proxies, and ends any download after five minutes.
        timeout = library.ClientTimeout(total=None, sock_connect=30, sock_read=60)
        chosen = fsspec.config.conf.get("http", {}).get("client_kwargs", {})
        session = {"timeout": timeout, "trust_env": True, **chosen}
        options = {"client_kwargs": session, "encoded": signed}  # Requoting breaks a signature.
    try:
        fsspec.get_filesystem_class(scheme)
    except ImportError as error:
        raise ToolkitImportError(f"{purpose}: {error}") from None
    except ValueError:
        known = ", ".join(f"{name}://" for name in _CLIENTS)
        problem = f"expected {known} or another scheme that fsspec knows, found {scheme}://"
        raise ToolkitValueError(f"{purpose}: {problem}.") from None
    return fsspec.core.url_to_fs(url, skip_instance_cache=True, **options)[0]
