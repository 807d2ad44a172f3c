"""Looking at a program's tensors, arrays and lines. PyTorch may be imported late, or never."""

import hashlib
import os
import sys
from collections.abc import Iterator, Mapping
from pathlib import Path
from types import ModuleType
from typing import Any, NamedTuple

import numpy as np

from toolkit._libraries import library_of
from toolkit.datasets._api import outer_frames

# How far two trials' losses may part. Kernels on a GPU add in any order.
NOISE, NOISE_ON_A_GPU = 1e-5, 1e-2
_MOST_DIGESTED = 1 << 16
_MOST_FILLS = 4
_MOST_PARTS = 4096
_BETWEEN = ("toolkit", "torch", "contextlib", "functools", "numpy", "random")


class _LazyTorch:
    def __getattr__(self, name: str) -> Any:
        return getattr(sys.modules["torch"], name)


torch: Any = _LazyTorch()


class Where(NamedTuple):
    file: str
    line: int

    def __str__(self) -> str:
        is_near = self.file.startswith(os.getcwd() + os.sep)
        return f"{os.path.relpath(self.file) if is_near else self.file}:{self.line}"


def here() -> Where | None:
    """Return the innermost line of the user's code, or else of the library that trains."""
    fallback = None
    for frame in outer_frames():
        library = library_of(file := frame.f_code.co_filename)
        if not library and not file.startswith("<"):
            return Where(os.path.abspath(file), frame.f_lineno)
        if fallback is None and library not in _BETWEEN:
            fallback = Where(file, frame.f_lineno)
    return fallback


def own_sources() -> dict[str, bytes]:
    """Return the user's files that the program has imported, by path."""
    modules = (one for one in [*sys.modules.values()] if issubclass(type(one), ModuleType))
    files = {str(vars(module).get("__file__")) for module in modules}
    own = (file for file in files if file.endswith(".py") and not library_of(file))
    return {os.path.abspath(file): Path(file).read_bytes() for file in filter(os.path.isfile, own)}


def is_tensor(value: object) -> bool:
    return "torch" in sys.modules and isinstance(value, torch.Tensor)


def leaves(value: Any) -> Iterator[Any]:
    """Yield what a batch or an item holds. A list of numbers is one array."""
    if isinstance(value, Mapping):
        value = list(value.values())
    if not isinstance(value, list | tuple):
        yield value
    elif isinstance(value, list) and value and all(type(v) in (int, float) for v in value):
        yield np.array(value)
    else:
        for part in value[:_MOST_PARTS]:
            yield from leaves(part)


def tensors(value: Any) -> list[Any]:
    found = filter(is_tensor, leaves(value))
    return [one for one in found if one.layout == torch.strided and not one.is_meta]


def as_array(value: Any) -> np.ndarray | None:
    """Return a tensor, an array or a number as a flat array; of a large one, an even sample."""
    if is_tensor(value):
        if not tensors(value) or value.is_complex() or value.is_nested:
            return None
        flat = value.detach().reshape(-1)
        sample: np.ndarray = flat[:: _stride(len(flat))].cpu().double().numpy()
        return sample
    if not (isinstance(value, int | float) or hasattr(value, "__array_interface__")):
        return None
    array = np.asarray(value).reshape(-1)
    return array[:: _stride(len(array))].astype(float) if array.dtype.kind in "biuf" else None


def _stride(length: int) -> int:
    return length // _MOST_DIGESTED | 1  # An odd one meets every channel.


def digest(*values: Any) -> bytes:
    found = hashlib.blake2b(digest_size=8)
    for value in values:
        if (array := as_array(value)) is not None:
            found.update(array.tobytes())
        elif isinstance(value, str | bytes | os.PathLike):
            found.update(ascii(value).encode())
    return found.digest()


class Padding(NamedTuple):
    """Each row's length, without the frames of `fill` at its end."""

    lengths: list[int]
    fill: float


def padding_of(batch: Any) -> Padding | None:
    """Recognize a (rows, time, ...) tensor whose rows end in a value that no row has inside."""
    if batch.ndim < 2 or len(batch) < 2 or batch.shape[1] < 3 or batch.dtype == torch.bool:
        return None
    frames = batch.detach().reshape(*batch.shape[:2], -1)
    ends = frames[:, -2:].flatten(1)
    for fill in ends[(ends == ends[:, :1]).all(1), 0].unique().tolist()[:_MOST_FILLS]:
        is_fill = (frames == fill).all(2)
        runs = is_fill.flip(1).long().cumprod(1).sum(1)
        # The first token may be the same as the padding, as in GPT-2.
        is_inside = int(is_fill[:, 1:].sum()) > int(runs.sum())
        is_plain = runs.max() >= 4 or (runs >= 2).sum() >= 2
        is_sorted = bool((frames[:, 1:] >= frames[:, :-1]).all())
        if is_plain and len(runs.unique()) > 1 and not (is_inside or is_sorted):
            lengths = (batch.shape[1] - runs).tolist()
            return Padding(lengths, fill) if min(lengths) else None
    return None


def some(names: list[str]) -> str:
    """Name the first few."""
    if len(names) > 3:
        return f"{', '.join(names[:2])} and {len(names) - 2} more"
    return " and ".join(filter(None, [", ".join(names[:-1]), *names[-1:]]))
