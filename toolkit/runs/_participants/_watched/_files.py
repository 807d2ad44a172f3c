"""One object's state in one file, which loads without unpickling anything.

A state with tensors is `NAME.pt`, for `torch.load(weights_only=True)`. Any other is `NAME.npz`: its
arrays, and its structure as JSON.
"""

import json
import sys
from collections.abc import Iterator, Mapping
from pathlib import Path
from typing import Any

import numpy as np

from toolkit._errors import ToolkitTypeError
from toolkit._extras import require

_PLAIN = (type(None), bool, int, float, str)
_STRUCTURE = "structure"


def save(folder: Path, name: str, thing: Any) -> None:
    state = _unwrapped(thing).state_dict()
    torch = sys.modules.get("torch")
    if torch and any(isinstance(leaf, torch.Tensor) for leaf in _leaves(state)):
        torch.save(_for_torch(state, name, torch), folder / f"{name}.pt")
        return
    arrays: dict[str, Any] = {}
    structure = json.dumps(_encode(state, name, arrays))
    arrays[_STRUCTURE] = np.array(structure)
    np.savez(folder / f"{name}.npz", **arrays)


def load(folder: Path, name: str, thing: Any) -> bool:
    """Restore `thing`, and tell whether there was a file for it."""
    thing = _unwrapped(thing)
    if (file := folder / f"{name}.pt").exists():
        torch = require("torch", purpose=f"Restoring {name!r}")
        # These two copy to their own device, so loading there first would take twice the memory.
        copies = isinstance(thing, torch.nn.Module | torch.optim.Optimizer)
        device = "cpu" if copies or not torch.cuda.is_available() else _to_current_device
        state = _from_torch(torch.load(file, map_location=device, weights_only=True))
    elif (file := folder / f"{name}.npz").exists():
        with np.load(file, allow_pickle=False) as arrays:
            state = _decode(json.loads(str(arrays[_STRUCTURE])), arrays)
    else:
        return False
    thing.load_state_dict(state)
    return True


def _unwrapped(thing: Any) -> Any:
    """Leave out DDP and `torch.compile`, so that a state loads with or without them."""
    torch = sys.modules.get("torch")
    while torch and isinstance(thing, torch.nn.Module):
        if isinstance(thing, torch.nn.parallel.DistributedDataParallel | torch.nn.DataParallel):
            thing = thing.module
        elif type(thing).__name__ == "OptimizedModule":
            (thing,) = thing.children()
        else:
            break
    return thing


def _to_current_device(storage: Any, location: str) -> Any:
    return storage.cuda() if location.startswith("cuda") else None


def _leaves(value: Any) -> Iterator[Any]:
    if isinstance(value, Mapping | list | tuple):
        for item in value.values() if isinstance(value, Mapping) else value:
            yield from _leaves(item)
    else:
        yield value


def _for_torch(value: Any, path: str, torch: Any) -> Any:
    """Spell out what `weights_only` would refuse, so that it is not the resume that fails."""
    if type(value) in (*_PLAIN, torch.Size) or isinstance(
        value, torch.Tensor | torch.dtype | torch.device
    ):
        return value
    if isinstance(value, Mapping) and all(type(key) in _PLAIN for key in value):
        items = {key: _for_torch(item, f"{path}[{key!r}]", torch) for key, item in value.items()}
        if type(value).__name__ not in ("OrderedDict", "Counter"):
            return items
        kind: Any = type(value)
        copy = kind(items)
        vars(copy).update(vars(value))  # A module's `_metadata` has its layers' versions.
        return copy
    if type(value) in (list, tuple):
        return type(value)(_for_torch(item, f"{path}[{n}]", torch) for n, item in enumerate(value))
    arrays: dict[str, Any] = {}
    structure = json.dumps(_encode(value, path, arrays))
    raw = {key: torch.tensor(_bytes_of(array)) for key, array in arrays.items()}
    return {f"toolkit.{_STRUCTURE}": structure, **raw}


def _from_torch(value: Any) -> Any:
    if isinstance(value, dict):
        if (structure := value.pop(f"toolkit.{_STRUCTURE}", None)) is not None:
            return _decode(
                json.loads(structure), {k: np.asarray(v.cpu()) for k, v in value.items()}
            )
        for key, item in value.items():
            value[key] = _from_torch(item)
    return type(value)(map(_from_torch, value)) if type(value) in (list, tuple) else value


def _encode(value: Any, path: str, arrays: dict[str, Any]) -> Any:
    """Return JSON: a plain value, or a list of a kind and its parts. Arrays go into `arrays`."""
    if type(value) in _PLAIN:
        return value
    if isinstance(value, bytes):
        return ["bytes", value.hex()]
    if isinstance(value, Mapping):
        pairs = ((key, item, f"{path}[{key!r}]") for key, item in value.items())
        return ["dict", [[_encode(k, at, arrays), _encode(v, at, arrays)] for k, v, at in pairs]]
    if isinstance(value, list | tuple | set):
        items = [_encode(item, f"{path}[{n}]", arrays) for n, item in enumerate(value)]
        if hasattr(value, "_fields"):
            return ["namedtuple", items, type(value).__module__, type(value).__qualname__]
        return [next(k for k in _COLLECTIONS if isinstance(value, _COLLECTIONS[k])), items]
    jax = sys.modules.get("jax")
    is_jax = jax is not None and isinstance(value, jax.Array)
    if is_jax and jax and jax.dtypes.issubdtype(value.dtype, jax.dtypes.prng_key):
        data = _encode(jax.random.key_data(value), path, arrays)
        return ["jax key", data, str(jax.random.key_impl(value))]
    if (is_jax or isinstance(value, np.ndarray | np.generic)) and not value.dtype.hasobject:
        array, key = np.asarray(value), str(len(arrays))
        is_numpys = array.dtype.type.__module__ == "numpy"  # Its files cannot name bfloat16.
        arrays[key] = array if is_numpys else _bytes_of(array)
        kind = "jax" if is_jax else "array" if isinstance(value, np.ndarray) else "scalar"
        return [kind, key, array.dtype.str if is_numpys else array.dtype.name, array.shape]
    raise ToolkitTypeError(
        f"run.watch cannot save {path}, a {type(value).__name__}, without pickle. Make "
        "state_dict() give numbers, text, arrays or tensors, in lists, tuples and dicts."
    )


_COLLECTIONS: dict[str, Any] = {"list": list, "tuple": tuple, "set": set}


def _decode(node: Any, arrays: Mapping[str, Any]) -> Any:
    match node:
        case ["bytes", text]:
            return bytes.fromhex(text)
        case ["dict", pairs]:
            return {_decode(key, arrays): _decode(item, arrays) for key, item in pairs}
        case ["namedtuple", items, module, name]:
            # Only a class that the program has loaded anyway: the file makes nothing run.
            kind: Any = getattr(sys.modules.get(module), name, None)
            is_known = isinstance(kind, type) and issubclass(kind, tuple)
            return tuple.__new__(kind if is_known else tuple, [_decode(i, arrays) for i in items])
        case ["jax key", data, implementation]:
            jax = require("jax", purpose="Restoring a JAX key")
            return jax.random.wrap_key_data(_decode(data, arrays), impl=implementation)
        case [kind, items]:
            return _COLLECTIONS[kind](_decode(item, arrays) for item in items)
        case [kind, key, dtype, shape]:
            array = _bytes_of(arrays[key]).view(dtype).reshape(shape)
            if kind == "jax":
                return require("jax.numpy", purpose="Restoring a JAX array").asarray(array)
            return array if kind == "array" else array[()]
    return node


def _bytes_of(array: Any) -> Any:
    return np.ascontiguousarray(array).reshape(-1).view(np.uint8)
