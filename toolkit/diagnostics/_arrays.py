"""Summaries of NumPy, PyTorch and JAX arrays. A framework is only ever taken from `sys.modules`."""

from __future__ import annotations

import contextlib
import gc
import itertools
import math
import re
import sys
import time
import types

from toolkit.diagnostics import _inspection as static
from toolkit.diagnostics._inspection import Guard, Unavailable, defined_by, short_name

TYPE_CHECKING = False
if TYPE_CHECKING:
    from collections.abc import Callable, Iterator
    from typing import Any

    # NaN count, inf count, least and greatest finite value.
    Scan = tuple[int, int, float, float]

SECONDS_PER_ARRAY = 0.4
_CHUNK = 1 << 18  # Bounds the temporary arrays, and the time between looks at the clock.
_DEVICE_CHUNK = 1 << 24
_MOST_BYTES_TO_FETCH = 1 << 28
_MOST_VALUES_LISTED = 8
_NOT_READ = "values not read"
_BYTES_FOR_OUTER_FRAMES = 32 << 20
_VALUES_SKIMMED = 1 << 14

_MOST_OBJECTS = 300
_SCALARS = (str, int, float, bool, bytes, type(None))
_CODE = (type, types.ModuleType, types.FunctionType, types.FrameType, types.GeneratorType)
# Before PyTorch 2.8, and in NCCL and cuDNN still, only the message tells of a device's failure.
# Where this misses one, the first read that fails ends the reading.
_DEVICE_FAILURE = (
    r"(?i)out ?of ?memory|MemoryError|AcceleratorError|(Xla|Jax)RuntimeError|RESOURCE_EXHAUSTED"
    r"|\b(cuda|hip|xpu|mps)\b.{0,20}(error|fail)|device-side|illegal memory|cublas|cudnn|nccl"
)


class ArrayBudget:
    """How much of its arrays one report may read, and what it has seen in them."""

    def __init__(self, guard: Guard) -> None:
        self.guard = guard
        self.read_devices = True
        self.in_outer_frame = False
        self.nans_seen = 0
        self._bytes_left = _BYTES_FOR_OUTER_FRAMES

    def allowance(self, count: int, item_bytes: int) -> int:
        """Return how many of `count` values to read. Frames far from the failure share a budget."""
        if self.in_outer_frame and count > _VALUES_SKIMMED:
            if count * item_bytes > self._bytes_left:
                return _VALUES_SKIMMED
            self._bytes_left -= count * item_bytes
        return count


def numpy_array(array: Any, reading: ArrayBudget) -> str:
    numpy = sys.modules["numpy"]
    array = numpy.ndarray.view(array, numpy.ndarray)  # Leaves a subclass's overrides behind.
    head = f"ndarray{array.shape} {array.dtype}"
    return _join(head, "memory unmapped" if is_unmapped(array) else _numpy_values(array, reading))


def torch_tensor(tensor: Any, reading: ArrayBudget) -> str:
    torch = sys.modules["torch"]

    def field(name: str) -> Any:
        return getattr(torch.Tensor, name).__get__(tensor)

    with torch._C.DisableTorchFunction():
        device, layout, is_nested = field("device"), field("layout"), field("is_nested")
        words = [f"{type(tensor).__name__}{tensor_shape(tensor)}", device]
        words += [layout] if layout != torch.strided else []
        words += ["requires_grad"] if field("requires_grad") else []
    head = " ".join(str(word).removeprefix("torch.") for word in words)
    # Reading a fake or distributed tensor would run its dispatch code, and perhaps a collective.
    dispatcher = defined_by(type(tensor), "__torch_dispatch__")
    if device.type == "meta" or is_nested:
        return head
    # A subclass may stand for data that is elsewhere.
    on_host = device.type == "cpu" and type(tensor) in (torch.Tensor, torch.nn.Parameter)
    if (dispatcher and dispatcher is not torch.Tensor) or not (on_host or reading.read_devices):
        return _join(head, _NOT_READ)
    if is_freed(tensor):
        return _join(head, "storage freed")
    return _join(head, _guarded(lambda t: _torch_values(t, reading), tensor, reading, on_host))


def tensor_shape(tensor: Any) -> str:
    torch = sys.modules["torch"]
    with torch._C.DisableTorchFunction():
        is_nested = torch.Tensor.is_nested.__get__(tensor)
        shape = "(nested)" if is_nested else tuple(torch.Tensor.shape.__get__(tensor))
        return f"{shape} {str(torch.Tensor.dtype.__get__(tensor)).removeprefix('torch.')}"


def jax_array(array: Any, reading: ArrayBudget) -> str:
    head = f"jax.Array{array.shape} {array.dtype}"
    if array.is_deleted():
        return _join(head, "deleted")
    devices = sorted(array.devices(), key=lambda device: device.id)
    more = f" and {len(devices) - 1} more" if len(devices) > 1 else ""
    head += f" {devices[0].platform}:{devices[0].id}{more}"
    on_host = devices[0].platform == "cpu"
    if not on_host and not (reading.read_devices and array.nbytes <= _MOST_BYTES_TO_FETCH):
        return _join(head, _NOT_READ)
    fetch = sys.modules["numpy"].asarray
    return _join(
        head, _guarded(lambda a: _numpy_values(fetch(a), reading), array, reading, on_host)
    )


def jax_tracer(tracer: Any, reading: ArrayBudget) -> str:
    return f"{short_name(type(tracer))}{tracer.aval.shape} {tracer.aval.dtype}, traced"


def _join(head: str, values: str) -> str:
    return f"{head}, {values}" if values else head


def _guarded(read: Callable[[Any], str], array: Any, reading: ArrayBudget, on_host: bool) -> str:
    """A device may hang, and a fresh thread is also free of the program's dispatch modes."""
    try:
        return reading.guard.call(read, array, vital=on_host)
    except Unavailable:
        # The device has failed, hangs or is full. Each further try would cost time, or worse.
        reading.read_devices = reading.read_devices and on_host
        return _NOT_READ


def _numpy_values(array: Any, reading: ArrayBudget) -> str:
    numpy = sys.modules["numpy"]
    size, kind = array.size, array.dtype.kind
    is_small_float = "float" in array.dtype.type.__name__ and array.itemsize < 4
    if kind in "US" and 0 < size <= _MOST_VALUES_LISTED and array.nbytes < 1000:
        return f"values {array.tolist()}"
    if not size or (kind not in "biufc" and not is_small_float):
        return ""
    if size <= _MOST_VALUES_LISTED:
        return _listed((array.astype("float32") if is_small_float else array).tolist(), reading)

    def scan(chunk: Any) -> Scan:
        if is_small_float or kind == "c":
            chunk = abs(chunk) if kind == "c" else chunk.astype("float32")
        low, high = chunk.min().item(), chunk.max().item()
        return _count(chunk, low, high, numpy)

    with numpy.errstate(all="ignore"):
        distinct = _without_broadcast(array, array.strides)
        return _statistics(distinct, size, scan, reading, _CHUNK, is_complex=kind == "c")


def _torch_values(tensor: Any, reading: ArrayBudget) -> str:
    torch = sys.modules["torch"]
    with torch._C.DisableTorchFunction():
        tensor = torch.Tensor.detach(tensor)
    stored = ""
    if tensor.layout != torch.strided:
        tensor = tensor._values() if tensor.is_sparse else tensor.values()
        stored = f"{tensor.numel():,} stored"
    size = tensor.numel()
    if not size:
        return stored

    def scan(chunk: Any) -> Scan:
        if chunk.is_quantized:
            chunk = chunk.dequantize()
        elif chunk.is_complex():
            chunk = chunk.abs()
        elif chunk.is_floating_point() and chunk.element_size() < 4:
            chunk = chunk.float()
        elif not chunk.is_signed() and chunk.element_size() > 1:
            chunk = chunk.double()  # Few operations take uint16 and wider.
        low, high = torch.aminmax(chunk)
        return _count(chunk, low.item(), high.item(), torch)

    if size <= _MOST_VALUES_LISTED and not tensor.is_quantized:
        values = _listed(tensor.tolist(), reading)
    else:
        chunk = _CHUNK if tensor.device.type == "cpu" else _DEVICE_CHUNK
        distinct = _without_broadcast(tensor, tensor.stride())
        values = _statistics(distinct, size, scan, reading, chunk, is_complex=tensor.is_complex())
    return _join(stored, values) if stored else values


def _count(chunk: Any, low: float, high: float, library: Any) -> Scan:
    """A NaN or inf spoils the minimum or maximum, so a clean chunk needs no further pass."""
    if math.isfinite(low) and math.isfinite(high):
        return 0, 0, low, high
    nans, infs = int(library.isnan(chunk).sum()), int(library.isinf(chunk).sum())
    finite = chunk[library.isfinite(chunk)]
    if not len(finite):
        return nans, infs, math.inf, -math.inf
    return nans, infs, finite.min().item(), finite.max().item()


def _without_broadcast(array: Any, strides: tuple[int, ...]) -> Any:
    if all(strides):
        return array
    return array[tuple(slice(None if stride else 1) for stride in strides)]


def _chunks(array: Any, most: int) -> Iterator[Any]:
    size = math.prod(array.shape)
    if size <= most:
        yield array
    elif rows := most // (size // len(array)):
        yield from (array[start : start + rows] for start in range(0, len(array), rows))
    else:
        for index in range(len(array)):
            yield from _chunks(array[index], most)


def _statistics(
    array: Any,
    size: int,
    scan: Callable[[Any], Scan],
    reading: ArrayBudget,
    most: int,
    is_complex: bool,
) -> str:
    """Scan what time and the budget allow. `size` counts the repeats that broadcasting adds."""
    deadline = time.monotonic() + min(SECONDS_PER_ARRAY, reading.guard.seconds_left() / 2)
    count = math.prod(array.shape)
    repeats = size // count
    item_bytes = array.element_size() if hasattr(array, "element_size") else array.itemsize
    allowed = reading.allowance(count, item_bytes)
    scans, read = [], 0
    for chunk in _chunks(array, min(most, allowed)):
        scans.append(scan(chunk))
        read += math.prod(chunk.shape) * repeats
        if allowed < count or time.monotonic() > deadline:
            break
    nans, infs, lows, highs = zip(*scans, strict=True)
    words = []
    if min(lows) <= max(highs):
        label = "magnitude" if is_complex else "range"
        words.append(f"{label} [{_number(min(lows), 4)}, {_number(max(highs), 4)}]")
    words += _non_finite(sum(nans) * repeats, sum(infs) * repeats, reading)
    return ", ".join(words) + (f" in the first {read:,} values" if read < size else "")


def _non_finite(nans: int, infs: int, reading: ArrayBudget) -> list[str]:
    reading.nans_seen += nans
    return [f"{count} {word}" for count, word in ((nans, "NaN"), (infs, "inf")) if count]


def _listed(values: Any, reading: ArrayBudget) -> str:
    if not isinstance(values, list):
        reading.nans_seen += values != values
        return f"value {_number(values)}"
    flat = values
    while isinstance(flat[0], list):
        flat = [value for row in flat for value in row]
    sizes = [abs(value) for value in flat]
    counts = _non_finite(sum(map(math.isnan, sizes)), sum(map(math.isinf, sizes)), reading)
    return ", ".join([f"values {_number(values)}", *counts])


def _number(value: Any, digits: int = 7) -> str:
    if isinstance(value, list):
        return f"[{', '.join(map(_number, value))}]"
    if isinstance(value, int):
        return str(value)
    return f"{value:.{7 if abs(value) >= 1000 else digits}g}"


# Arrays that it would kill or hang the process to read.


def is_device_failure(error: BaseException) -> bool:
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
