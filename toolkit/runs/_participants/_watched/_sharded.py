"""Modules whose weights are spread over the ranks, and their optimizers.

`torch.distributed.checkpoint` saves each rank's part, and loads them on any number of ranks.
"""

import importlib
import sys
from collections.abc import Mapping
from pathlib import Path
from typing import Any

_SUFFIX = ".sharded"


def is_sharded(objects: Mapping[str, Any]) -> bool:
    return any(map(_is_sharded_module, objects.values()))


def save(folder: Path, objects: Mapping[str, Any]) -> list[str]:
    """Save the sharded objects, together with all other ranks, and return their names."""
    owners = {name: _owner(thing, objects) for name, thing in objects.items()}
    names = [name for name, module in owners.items() if _is_sharded_module(module)]
    for name in names:
        state = _state(objects[name], owners[name])
        _library("").save(state, checkpoint_id=folder / f"{name}{_SUFFIX}")
    return names


def load(folder: Path, objects: Mapping[str, Any], wanted: Mapping[str, Any]) -> list[str]:
    """Restore those of `wanted` that were saved in shards, and return their names."""
    names = [name for name in wanted if (folder / f"{name}{_SUFFIX}").is_dir()]
    for name in names:
        thing, module = objects[name], _owner(objects[name], objects)
        state = _state(thing, module)
        _library("").load(state, checkpoint_id=folder / f"{name}{_SUFFIX}")
        if thing is module:
            _library(".state_dict").set_model_state_dict(module, state)
        else:
            _library(".state_dict").set_optimizer_state_dict(module, thing, optim_state_dict=state)
    return names


def _state(thing: Any, module: Any) -> Any:
    if thing is module:
        return _library(".state_dict").get_model_state_dict(module)
    return _library(".state_dict").get_optimizer_state_dict(module, thing)


def _owner(thing: Any, objects: Mapping[str, Any]) -> Any:
    """Return a module itself, or the watched module that an optimizer trains; otherwise None."""
    torch = sys.modules.get("torch")
    if torch is None or isinstance(thing, torch.nn.Module):
        return thing if torch else None
    if not isinstance(thing, torch.optim.Optimizer):
        return None
    trained = {id(weight) for group in thing.param_groups for weight in group["params"]}
    modules = (module for module in objects.values() if isinstance(module, torch.nn.Module))
    return next((m for m in modules if trained <= set(map(id, m.parameters()))), None)


def _is_sharded_module(thing: Any) -> bool:
    torch = sys.modules.get("torch")
    if torch is None or not isinstance(thing, torch.nn.Module):
        return False
    # By name, since importing these classes takes a second.
    parts = [*thing.modules(), *thing.parameters()]
    kinds = {base.__name__ for kind in set(map(type, parts)) for base in kind.__mro__}
    return bool(kinds & {"DTensor", "FSDPModule", "FullyShardedDataParallel"})


def _library(part: str) -> Any:
    return importlib.import_module(f"torch.distributed.checkpoint{part}")
