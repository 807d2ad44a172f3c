"""What a failed request means, and waiting for a server that is away."""

import math
import os
import random
import re
import ssl
import sys
import time
from collections.abc import Callable, Iterator
from typing import TypeVar

from toolkit._errors import ToolkitError, ToolkitValueError
from toolkit.datasets._base._errors import DataError
from toolkit.datasets._bytes._cache import is_full_disk
from toolkit.datasets._bytes._paths import no_such_file, shown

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
            reason = _reason(causes)
        else:
            note_answer(url)
            if failing_since is not None:
                print(f"toolkit: {_server(url)} is back", file=sys.stderr)
            return answer
        if failing_since is None:
            failing_since = time.monotonic()
            if patience:
                wait = f"Trying again for up to {patience:g} seconds."
                print(f"toolkit: cannot read {shown(url)!r} ({reason}). {wait}", file=sys.stderr)
        if (left := failing_since + patience - time.monotonic()) <= 0:
            raise ServerAwayError(
                f"the server could not be reached for {patience:g} seconds ({reason}). Check the "
                "address and the network, or set TOOLKIT_RETRY_SECONDS to wait longer.",
                dataset=dataset,
                file=shown(url),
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
        problem = f"access was denied, or there are no credentials ({_reason(causes)}). {advice}"
        return AccessDeniedError(problem, dataset=dataset, file=shown(url))
    if status in (404, 410) or [type(cause) for cause in causes] == [FileNotFoundError]:
        return no_such_file(url, dataset=dataset)
    return DataError(f"it cannot be fetched ({_reason(causes)}).", dataset=dataset, file=shown(url))


def _status(error: BaseException) -> int | None:
    response = getattr(error, "response", None)
    if isinstance(response, dict):
        status = response.get("ResponseMetadata", {}).get("HTTPStatusCode")
    else:
        status = getattr(response, "status_code", None) or getattr(error, "status", None)
    status = status or getattr(error, "code", None)
    return status if isinstance(status, int) and status >= 400 else None


def _reason(causes: list[BaseException]) -> str:
    cause = next((one for one in causes if not isinstance(one, FileNotFoundError)), causes[0])
    text = re.sub(r"\w+://[^\s'\"]+", lambda url: shown(url[0]), " ".join(str(cause).split()))
    return f"{type(cause).__name__}: {text:.300}".removesuffix(": ")
