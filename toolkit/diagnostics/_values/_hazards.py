"""Arrays that it would kill or hang the process to read."""

from __future__ import annotations

import contextlib
import gc
import itertools
import re
import sys
import types

from toolkit.diagnostics._values import _static as static

TYPE_CHECKING = False
if TYPE_CHECKING:
    from typing import Any

_MOST_OBJECTS = 300
_SCALARS = (str, int, float, bool, bytes, type(None))
_CODE = (type, types.ModuleType, types.FunctionType, types.FrameType, types.GeneratorType)
# Before PyTorch 2.8, and in NCCL and cuDNN still, only the message tells of a device's failure.
# Where this misses one, the first read that fails ends the reading.
_DEVICE_FAILURE = (
    r"(?i)out ?of ?memory|MemoryError|AcceleratorError|(Xla|Jax)RuntimeError|RESOURCE_EXHAUSTED"
    r"|\b(cuda|hip|xpu|mps)\b.{0,20}(error|fail)|device-side|illegal memory|cublas|cudnn|nccl"
)


def is_device_failure(error: BaseException) -> bool:
    """Tell whether reading a tensor on an accelerator could now fail or hang."""
    arguments = vars(BaseException)["args"].__get__(error)
    texts = [one[:2000] for one in arguments if type(one) is str]
    return bool(re.search(_DEVICE_FAILURE, " ".join([static.exception_name(type(error)), *texts])))


def is_freed(tensor: Any) -> bool:
    """Tell whether a tensor reaches past its storage, as it does once FSDP has shrunk that."""
    torch = sys.modules["torch"]
    # Sparse, nested and wrapping tensors have no storage of their own.
    with contextlib.suppress(RuntimeError, ValueError), torch._C.DisableTorchFunction():
        plain = torch.Tensor
        steps = zip(plain.size(tensor), plain.stride(tensor), strict=True)
        last = plain.storage_offset(tensor) + sum((size - 1) * stride for size, stride in steps)
        needed = (last + 1) * plain.element_size(tensor) if plain.numel(tensor) else 0
        return bool(needed > plain.untyped_storage(tensor).nbytes())
    return False


def is_unmapped(array: Any) -> bool:
    """Tell whether a NumPy array's file or shared memory was closed or cut short under it."""
    ndarray, base = sys.modules["numpy"].ndarray, array
    try:
        while static.is_a(base, (ndarray, memoryview)):
            base = base.obj if type(base) is memoryview else ndarray.base.__get__(base)
        if static.short_name(type(base)) != "mmap.mmap":
            return False
        length = len(base)
    except ValueError:  # It is closed.
        return True
    with contextlib.suppress(OSError, ValueError):  # It has no file.
        return bool(base.size() < length)
    return False


def holds_lost_array(value: object) -> bool:
    """Tell whether a `repr` of the value might print a freed or unmapped array."""
    kinds = [
        (getattr(sys.modules.get(module), name, None), is_lost)
        for module, name, is_lost in (
            ("torch", "Tensor", is_freed),
            ("numpy", "ndarray", is_unmapped),
        )
    ]
    checks = [(kind, is_lost) for kind, is_lost in kinds if kind is not None]
    pending: list[Any] = [value] if checks else []
    for one in itertools.islice(pending, _MOST_OBJECTS):
        if found := [is_lost for kind, is_lost in checks if static.is_a(one, kind)]:
            if found[0](one):
                return True
        elif len(pending) < _MOST_OBJECTS:
            parts = itertools.islice(_parts(one), _MOST_OBJECTS)
            pending += [part for part in parts if not static.is_exactly(part, _SCALARS)]
    return False


def _parts(value: Any) -> Any:
    if static.is_a(value, dict):
        return dict.values(value)
    for base in (list, tuple):
        if static.is_a(value, base):
            return base.__iter__(value)
    if static.is_a(value, _CODE):  # It leads to whole modules, which no `repr` prints.
        return ()
    return static.fields(value).values() or gc.get_referents(value)  # Such as a deque or a set.
