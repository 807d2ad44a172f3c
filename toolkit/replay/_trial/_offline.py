"""Keeping a trial from the trackers and stores of a program that cannot know it is one."""

import functools
import os
import re
import tempfile
from collections.abc import Callable, Collection
from typing import Any

from toolkit._libraries import Patches

_VARIABLES = {
    "WANDB_MODE": "disabled",
    "COMET_MODE": "offline",
    "COMET_ONLINE": "0",
    "NEPTUNE_MODE": "debug",
    "CLEARML_OFFLINE_MODE": "1",
    "MLFLOW_ALLOW_FILE_STORE": "true",
    "MLFLOW_DISABLE_TELEMETRY": "true",
}
CHANGING = ("PUT", "PATCH", "DELETE")
# Reading from a store or a hub takes these: logging in, and asking about files.
_ONLY_READING = re.compile(
    r"PUT [^?]*/latest/api/token$|POST (sts\.|[^?]*(token/?($|\?)|/oauth2?/|/paths-info\b))", re.I
)
# S3 deletes in bulk with a POST, and Google's store uploads with one.
_CHANGING_POST = re.compile(r"POST .*(\?delete\b|/upload/storage/)")


def silence_trackers() -> None:
    """The program's calls succeed, and what they log stays in the trial."""
    os.environ.update(_VARIABLES)
    if uri := os.getenv("MLFLOW_TRACKING_URI"):
        os.environ["MLFLOW_TRACKING_URI"] = _local(uri)
    joins: dict[str, Callable[[Any], None]] = {
        "wandb": _join_wandb,
        "mlflow": _join_mlflow,
        "huggingface_hub.hf_api": _join_hub,
        "transformers.trainer": _join_trainer,
    }
    Patches().on_import(joins, lambda module: joins[module.__name__](module))


def _join_wandb(wandb: Any) -> None:
    init = wandb.init
    wandb.init = lambda *args, **options: init(*args, **{**options, "mode": "disabled"})


def _local(uri: Any) -> Any:
    is_remote = uri and re.match(r"databricks|(?!file|sqlite)[\w+]+://", str(uri))
    return f"file://{tempfile.gettempdir()}/mlflow-of-a-trial" if is_remote else uri


def _join_mlflow(mlflow: Any) -> None:
    choose, construct = mlflow.set_tracking_uri, mlflow.MlflowClient.__init__

    def local_client(client: Any, tracking_uri: Any = None, *args: Any, **kwargs: Any) -> None:
        construct(client, _local(tracking_uri), *args, **kwargs)

    mlflow.set_tracking_uri = lambda uri: choose(_local(uri))
    mlflow.MlflowClient.__init__ = local_client


def _join_hub(module: Any) -> None:
    def create_repo(api: Any, repo_id: str, **_: object) -> Any:
        return module.RepoUrl(f"{api.endpoint}/{repo_id}")

    uploads = dict.fromkeys(("create_commit", "upload_file", "upload_folder"), _nothing)
    for name, method in {**uploads, "create_repo": create_repo}.items():
        setattr(module.HfApi, name, method)
        setattr(module, name, getattr(module.api, name))


def _join_trainer(module: Any) -> None:
    module.Trainer.push_to_hub = module.Trainer._push_from_checkpoint = _nothing


def _nothing(*_: object, **__: object) -> None:
    pass


def refuse_requests(methods: Collection[str]) -> None:
    """Make HTTP requests with these methods fail, in the three clients that libraries use."""

    def guard(kind: Any, name: str, describe: Callable[..., tuple[Any, Any]]) -> None:
        send = getattr(kind, name)

        @functools.wraps(send)
        def guarded(*args: Any, **kwargs: Any) -> Any:
            method, url = describe(*args, **kwargs)
            place = re.sub(r"^\w+://([^/@]*@)?", "", str(url))
            request = f"{(method := str(method).upper())} {place}"
            is_refused = method in methods and not _ONLY_READING.match(request)
            if is_refused or _CHANGING_POST.match(request):
                host = re.split("[/?]", place)[0]
                raise PermissionError(f"A trial of the toolkit sends no {method} to {host}.")
            return send(*args, **kwargs)

        setattr(kind, name, guarded)

    def join(module: Any) -> None:
        if module.__name__ == "http.client":
            guard(module.HTTPConnection, "putrequest", lambda c, m, u, *_, **__: (m, c.host + u))
        elif module.__name__ == "aiohttp":
            guard(module.ClientSession, "_request", _of_aiohttp)
        else:
            guard(module.HTTPTransport, "handle_request", lambda _, r: (r.method, r.url))
            guard(module.AsyncHTTPTransport, "handle_async_request", lambda _, r: (r.method, r.url))

    Patches().on_import(["http.client", "aiohttp", "httpx", "httpx2"], join)


def _of_aiohttp(
    session: object, method: str, str_or_url: object, **_: object
) -> tuple[str, object]:
    return method, str_or_url
