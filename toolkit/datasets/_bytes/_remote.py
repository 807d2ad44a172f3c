"""Objects on a server, through fsspec: what a failed request means, and waiting out an outage."""

import math
import os
import random
import ssl
import sys
import threading
import time
import urllib.parse
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any, Literal, NamedTuple, TypeVar

from toolkit._errors import ToolkitError, ToolkitImportError, ToolkitValueError
from toolkit._extras import require
from toolkit._logging import log
from toolkit.datasets._base._errors import DataError, hide_logins, is_web_url, login_of, shown
from toolkit.datasets._bytes._cache import is_full_disk
from toolkit.datasets._bytes._paths import no_such_file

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
# The Hub describes a file only by listing its folder, and limits the requests in five minutes.
_LISTING_SECONDS = 60
_listings: dict[str, tuple[float, dict[str, Any]]] = {}

T = TypeVar("T")

# A server that has never answered is more likely a typing mistake than an outage.
_SECONDS_FOR_A_NEW_SERVER = 30.0
_SECONDS_FOR_A_KNOWN_SERVER = 3600.0
_FIRST_PAUSE, _LONGEST_PAUSE = 0.25, 20.0

# The clients behind fsspec share no exceptions, and each is optional: so these go by class name.
_NO_CREDENTIALS = {
    *("PermissionError", "NoCredentialsError", "PartialCredentialsError", "ProfileNotFound"),
    *("DefaultCredentialsError", "RefreshError", "TokenRetrievalError", "SSOError"),
}
_NO_CONNECTION = {
    *("ConnectionError", "TimeoutError", "gaierror", "TransportError", "HTTPClientError"),
    *("ClientConnectionError", "ClientPayloadError", "IncompleteReadError"),
}
_HOW_TO_LOG_IN = {
    "s3": "Check AWS_ACCESS_KEY_ID and AWS_SECRET_ACCESS_KEY, or AWS_PROFILE, and "
    "AWS_ENDPOINT_URL. For a public bucket, set FSSPEC_S3='{\"anon\": true}'.",
    "gs": "Set GOOGLE_APPLICATION_CREDENTIALS, or run `gcloud auth application-default login`.",
    "hf": "Check the repository's name. If it is private or gated, set HF_TOKEN.",
}

_known_servers: set[str] = set()


class ObjectInfo(NamedTuple):
    """What a server says about a URL."""

    size: int | None
    version: str
    is_folder: bool


def describe(url: str, *, dataset: str | None) -> ObjectInfo:
    return retrying(lambda: _describe(url), url, dataset=dataset)


def forget_listings() -> None:
    """Call it once for a dataset, so that it gets the newest versions."""
    _listings.clear()


def download(url: str, expected: ObjectInfo, target: Path, *, dataset: str | None) -> None:

    def attempt() -> None:
        system, path = _connect(url)
        if path.startswith("hf://"):
            _from_listing(system, path)
        system.get_file(path, str(target))
        now = _describe(url)
        versioned = now.version != _ONLY_THIS_PROGRAM
        if now.size != expected.size or (versioned and now.version != expected.version):
            raise DataError(
                "the object was replaced after the dataset was built. A dataset's files must not "
                "change while it is in use: restore it, or build the dataset again.",
                dataset=dataset,
                file=url,
            )
        if expected.size not in (None, arrived := target.stat().st_size):
            raise ConnectionError(f"{arrived} of {expected.size} bytes arrived")

    retrying(attempt, url, dataset=dataset)


def listed(method: Literal["glob", "find"], url: str, *, dataset: str | None) -> list[str]:
    """Return the URLs of the objects that match a pattern, or lie at any depth of a folder."""

    def attempt() -> list[str]:
        system, path = _connect(url)
        system.invalidate_cache()
        found = getattr(system, method)(path, detail=True)
        scheme = url.partition(":")[0]
        names = (name for name, info in found.items() if info["type"] != "directory")
        return [f"{scheme}://{name}" for name in names if not name.endswith("/")]

    return retrying(attempt, url, dataset=dataset)


def _describe(url: str) -> ObjectInfo:
    system, path = _connect(url)
    if not path.startswith("hf://") or (info := _from_listing(system, path)) is None:
        system.invalidate_cache(path)
        info = system.info(path)
    version = next((str(info[name]) for name in _VERSIONS if info.get(name)), _ONLY_THIS_PROGRAM)
    # Google tells the size that it stores, and sends such an object unpacked.
    size = None if info.get("contentEncoding") == "gzip" else info.get("size")
    return ObjectInfo(size, version, info["type"] == "directory")


def _from_listing(system: Any, path: str) -> Any:
    """Return what a recent listing of its folder says of a path; None for a repository itself."""
    if not system.resolve_path(path).path_in_repo:
        return None
    folder, _, name = path.rstrip("/").rpartition("/")
    ends, listing = _listings.get(folder, (0.0, {}))
    if time.monotonic() > ends:
        found = system.ls(folder, detail=True, refresh=True)
        listing = {info["name"].rpartition("/")[2]: info for info in found}
        _listings[folder] = time.monotonic() + _LISTING_SECONDS, listing
    # Each thread has a client, which would list the folder again before its first download.
    system.dircache[system.resolve_path(folder).unresolve()] = list(listing.values())
    if name not in listing:
        raise FileNotFoundError(path)
    return listing[name]


def _connect(url: str) -> tuple[Any, str]:
    """Return this process's client for a URL, and the path that it takes."""
    scheme, _, rest = url.partition("://")
    scheme, signed = scheme.lower(), is_web_url(url) and "?" in url
    url = f"{scheme}://{rest}"
    if scheme in _HOW_TO_LOG_IN and login_of(url):
        problem = f"{scheme}:// takes no login in the URL. {_HOW_TO_LOG_IN[scheme]}"
        raise AccessDeniedError(problem, file=url)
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


class AccessDeniedError(DataError, PermissionError):
    """Credentials are missing, wrong, or not enough for this object."""


class ServerAwayError(DataError, ConnectionError):
    """A server did not answer for as long as we wait."""


def note_answer(url: str) -> None:
    """Remember that the server of `url` exists, and so is worth a long wait."""
    _known_servers.add(_server(url))


def retrying(request: Callable[[], T], url: str, *, dataset: str | None) -> T:
    """Make a request. Repeat it, with growing pauses, while its failure is one that may pass."""
    patience, pause = _patience(url), _FIRST_PAUSE
    handled, failing_since = sys.exception(), None
    while True:
        try:
            answer = request()
        except Exception as error:
            if isinstance(error, ToolkitError) or is_full_disk(error):
                raise
            causes = list(_causes(error, handled))
            # Never chained: a client's own error shows the whole URL, with its signature.
            if lasting := _lasting_error(causes, url, dataset):
                raise lasting from None
            reason = _reason(causes, url)
        else:
            note_answer(url)
            if failing_since is not None:
                log.info("%s is back", _server(url))
            return answer
        if failing_since is None:
            failing_since = time.monotonic()
            if patience:
                wait = f"Trying again for up to {patience:g} seconds."
                log.warning("cannot read %r (%s). %s", shown(url), reason, wait)
        if (left := failing_since + patience - time.monotonic()) <= 0:
            raise ServerAwayError(
                f"the server could not be reached for {patience:g} seconds ({reason}). Check the "
                "address and the network, or set TOOLKIT_RETRY_SECONDS to wait longer.",
                dataset=dataset,
                file=url,
            )
        # Ranks should not all come back at once, and the user's own generator must not move.
        time.sleep(min(pause * random.SystemRandom().uniform(0.5, 1), left))
        pause = min(2 * pause, _LONGEST_PAUSE)


def _patience(url: str) -> float:
    if not (text := os.environ.get("TOOLKIT_RETRY_SECONDS")):
        known = _server(url) in _known_servers
        return _SECONDS_FOR_A_KNOWN_SERVER if known else _SECONDS_FOR_A_NEW_SERVER
    try:
        seconds = float(text)
    except ValueError:
        seconds = math.nan
    if not seconds >= 0:
        raise ToolkitValueError(f"TOOLKIT_RETRY_SECONDS must be 0 or more; found {text!r}.")
    return seconds


def _server(url: str) -> str:
    return "/".join(shown(url).split("/")[:3])


def _causes(error: BaseException | None, older: BaseException | None) -> Iterator[BaseException]:
    """Yield an error and those behind it. fsspec reports any HTTP failure as a missing file."""
    for _ in range(10):
        if error is None or error is older:
            return
        yield error
        error = error.__cause__ or error.__context__


def _lasting_error(causes: list[BaseException], url: str, dataset: str | None) -> DataError | None:
    """Return the error for a failure that waiting will not mend."""
    status = next(filter(None, map(_status, causes)), 0)
    kinds = {kind.__name__ for cause in causes for kind in type(cause).__mro__}
    untrusted = any(isinstance(cause, ssl.SSLCertVerificationError) for cause in causes)
    if status in (408, 429) or status >= 500 or (kinds & _NO_CONNECTION and not untrusted):
        return None
    if status in (401, 403) or kinds & _NO_CREDENTIALS:
        advice = _HOW_TO_LOG_IN.get(url.partition(":")[0], "Check the URL's login or signature.")
        problem = (
            f"access was denied, or there are no credentials ({_reason(causes, url)}). {advice}"
        )
        return AccessDeniedError(problem, dataset=dataset, file=url)
    if status in (404, 410) or [type(cause) for cause in causes] == [FileNotFoundError]:
        return no_such_file(url, dataset=dataset)
    return DataError(f"it cannot be fetched ({_reason(causes, url)}).", dataset=dataset, file=url)


def _status(error: BaseException) -> int | None:
    response = getattr(error, "response", None)
    if isinstance(response, dict):
        status = response.get("ResponseMetadata", {}).get("HTTPStatusCode")
    else:
        status = getattr(response, "status_code", None) or getattr(error, "status", None)
    status = status or getattr(error, "code", None)
    return status if isinstance(status, int) and status >= 400 else None


def _reason(causes: list[BaseException], url: str) -> str:
    cause = next((one for one in causes if not isinstance(one, FileNotFoundError)), causes[0])
    text = hide_logins(" ".join(str(cause).split()))
    # A client may also quote a part of the URL by itself.
    for secret in (login_of(url), url.partition("?")[2] if "?" not in shown(url) else ""):
        text = text.replace(secret, "").replace(urllib.parse.unquote(secret), "")
    return f"{type(cause).__name__}: {text:.300}".removesuffix(": ")
