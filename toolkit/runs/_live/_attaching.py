"""Finding the integration for the argument of `run.attach`."""

import importlib
from typing import Any

from toolkit._errors import ToolkitTypeError
from toolkit.datasets import Loader

# By the top-level package and name of a class or a base. Each module has `attach(run, thing)`.
_INTEGRATIONS = {
    "lightning.Trainer": "_trainers._lightning",
    "pytorch_lightning.Trainer": "_trainers._lightning",
    "torch.DataLoader": "_torch_loader",
    "transformers.Trainer": "_trainers._hf",
}


def attach(run: object, thing: Any) -> Any:
    if isinstance(thing, Loader):
        return thing
    for base in thing.__class__.__mro__:
        if module := _INTEGRATIONS.get(f"{base.__module__.partition('.')[0]}.{base.__name__}"):
            return importlib.import_module(f"toolkit._integrations.{module}").attach(run, thing)
    raise ToolkitTypeError(
        "run.attach takes a PyTorch DataLoader, a Hugging Face Trainer or a Lightning Trainer; "
        f"found {type(thing).__name__}. For a model or an optimizer, use run.watch."
    )
