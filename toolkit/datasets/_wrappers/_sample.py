"""Finding out by experiment whether a dataset may be cached, and whether a cache still holds."""

import contextlib
import contextvars
import fcntl
import functools
import gc
import os
import pickle
import random
import stat
import sys
import tempfile
from collections.abc import Callable, Iterable, Iterator, Mapping
from types import CodeType, FrameType, FunctionType, ModuleType
from typing import Any

import numpy as np

from toolkit._errors import contextmanager
from toolkit._generators import OwnGenerators
from toolkit.datasets._base._spec import Array
from toolkit.datasets._core._rows import Rows
from toolkit.datasets._wrappers._provenance import is_library, profiling

_DESCRIPTORS = "/proc/self/fd"
_SIZE = 12
_READ_TWICE = 6
_READ_IN_EACH_EPOCH = 2
_GENERATORS = (random.Random, np.random.RandomState, np.random.Generator)
_HOLD_NOTHING = {str, bytes, int, float, bool, type(None), CodeType}

Arrays = Mapping[str, Array]
# Code that has run, and its global variables.
Calls = dict[CodeType, dict[str, Any]]

# Descriptor -> device and inode, of the files that such calls have opened and left open.
_left_open: dict[int, tuple[int, int]] = {}


@contextmanager
def trying_out() -> Iterator[None]:
    """Call a user's code only to see what it does, so that the program goes on as without that.

    Inside, draws leave the global generators alone, and no opened file is shared with a fork: a
    function may open its file at the first call, so that each worker has its own. Workers that
    inherited it would share one position, and read each other's bytes.
    """
    before = _open_files()
    try:
        with OwnGenerators(0):
            yield
    finally:
        _left_open.update(_open_files().items() - before.items())


def _open_files() -> dict[int, tuple[int, int]]:
    numbers = map(int, os.listdir(_DESCRIPTORS)) if os.path.isdir(_DESCRIPTORS) else ()
    return {number: file for number in numbers if (file := _file_being_read(number))}


def _file_being_read(descriptor: int) -> tuple[int, int] | None:
    with contextlib.suppress(OSError):
        only_reads = fcntl.fcntl(descriptor, fcntl.F_GETFL) & os.O_ACCMODE == os.O_RDONLY
        if only_reads and stat.S_ISREG((status := os.fstat(descriptor)).st_mode):
            return status.st_dev, status.st_ino
    return None


def _open_anew() -> None:
    for descriptor, file in _left_open.items():
        if _file_being_read(descriptor) == file:
            with contextlib.suppress(OSError), open(f"{_DESCRIPTORS}/{descriptor}", "rb", 0) as own:
                own.seek(os.lseek(descriptor, 0, os.SEEK_CUR))
                os.dup2(own.fileno(), descriptor, inheritable=False)


os.register_at_fork(after_in_child=_open_anew)


class VariesError(Exception):
    """Reading a sequence again would give other arrays. The message says how that showed."""


class Sample:
    """Some sequences from all over a corpus, as they come today. Raises a `VariesError`.

    Attributes:
        reseeds: Reading sets a global generator, always to the same state, which is no draw.
    """

    def __init__(self, rows: Rows) -> None:
        self._pid = os.getpid()
        self._count = len(rows)
        indices = np.unique(np.linspace(0, len(rows) - 1, min(len(rows), _SIZE)).astype(int))
        with trying_out():
            at_first = global_states()
            self._seqs = _readable(rows, indices.tolist())
            self.reseeds = global_states() != at_first
            again, before = list(self._seqs)[:: _SIZE // _READ_TWICE], global_states()
            read_again = functools.partial(self._come_again, rows, again)
            with _noting_calls() as calls:
                is_repeatable = read_again()
            if not is_repeatable:
                raise VariesError("gives other arrays when a sequence is read again")
            if random.SystemRandom.getrandbits.__code__ in calls:  # As `default_rng()` does.
                raise VariesError("draws from a generator without a seed")
            # An augmentation that seldom changes a sequence still draws for each.
            if keeps_drawing(before, read_again):
                raise VariesError("draws random numbers")
            if generators := _generators_within_reach(rows, calls):
                states = functools.partial(_states, generators)
                before = states()
                if not read_again() or keeps_drawing(before, read_again, states):
                    raise VariesError("draws random numbers")

    def is_in(self, read: Callable[[int], Arrays]) -> bool:
        return all(_same(read(index), seq) for index, seq in self._seqs.items())

    def check_again(self, rows: Rows, epoch: int) -> None:
        """Raise if the program has changed the dataset since, which a worker would not see."""
        turn = np.roll(list(self._seqs), -epoch * _READ_IN_EACH_EPOCH)[:_READ_IN_EACH_EPOCH]
        some = turn.tolist() if os.getpid() == self._pid else []
        before = global_states()
        # An old run that started after the dataset was built counts its filtered rows too.
        if len(rows) != self._count or not self._come_again(rows, some):
            raise VariesError("has changed since it was cached")
        if keeps_drawing(before, lambda: self._come_again(rows, some)):
            raise VariesError("has begun to draw random numbers")

    def _come_again(self, rows: Rows, indices: list[int]) -> bool:
        return all(_same(seq, self._seqs[at]) for at, seq in _readable(rows, indices).items())


def global_states() -> object:
    """Return what changes with each draw from the generators of `random`, NumPy and torch."""
    _, key, *position = np.random.get_state()
    torch = sys.modules.get("torch")
    of_torch = torch and torch.get_rng_state().numpy().tobytes()
    return random.getstate(), np.asarray(key).tobytes(), position, of_torch


def keeps_drawing(
    before: object, read_again: Callable[[], object], states: Callable[[], object] = global_states
) -> bool:
    """Whether generators that have moved since `before` move again with the same reading.

    They do not if the code seeds them itself, or if it was another thread that drew.
    """
    if (after := states()) == before:
        return False
    read_again()
    return states() != after


def _readable(rows: Rows, indices: Iterable[int]) -> dict[int, Arrays]:
    seqs: dict[int, Arrays] = {}
    for index in indices:
        with contextlib.suppress(Exception):  # It is reported when its turn comes.
            seqs[index] = rows.read(index)
    return seqs


def _generators_within_reach(rows: Rows, calls: Calls) -> list[Any]:
    """Follow what `rows` hold, and the globals that the code names.

    A library's function counts only if it was called, or all of every library would be searched.
    """
    torch = sys.modules.get("torch")
    kinds = (*_GENERATORS, torch.Generator) if torch else _GENERATORS
    called = [code for code in calls if not str(calls[code].get("__name__")).startswith("toolkit.")]
    names = {name for code in called for name in _names_in(code)}

    def named(variables: dict[str, Any], names: set[str]) -> list[Any]:
        items = list(variables.items())
        return [value for name, value in items if name in names or type(value) in kinds]

    def held_by(value: Any) -> list[Any]:
        if type(value) is FunctionType:
            held = [value.__closure__, value.__defaults__, value.__kwdefaults__, vars(value)]
            if calls and is_library(value.__globals__.get("__name__")):
                return held
            names.update(own := set(_names_in(value.__code__)))  # It may run in another thread.
            return held + named(value.__globals__, own)
        if issubclass(type(value), ModuleType):  # Asking a lazy module for anything would load it.
            return named(object.__getattribute__(value, "__dict__"), names)
        if type(value) is np.ndarray and value.dtype.hasobject:
            return list(value.flat)
        return gc.get_referents(value)

    waiting: list[Any] = [rows, contextvars.copy_context()]
    for code in called:
        waiting += named(calls[code], set(_names_in(code)))
    of_file_names = getattr(getattr(tempfile, "_name_sequence", None), "_rng", None)
    found, seen = [], {id(of_file_names): of_file_names}
    while waiting:
        if type(value := waiting.pop()) in _HOLD_NOTHING or id(value) in seen:
            continue
        seen[id(value)] = value
        if type(value) not in kinds:
            waiting += held_by(value)
        elif type(value) in _GENERATORS or value.device.type == "cpu":
            found.append(value)
    return found


def _names_in(code: CodeType) -> Iterator[str]:
    """Yield those of variables and attributes, and any text, which `getattr` may get."""
    yield from code.co_names
    for constant in code.co_consts:
        if isinstance(constant, CodeType):
            yield from _names_in(constant)
        elif isinstance(constant, str):
            yield constant


def _states(generators: list[Any]) -> object:
    return [
        pickle.dumps(each) if type(each) in _GENERATORS else each.get_state().numpy().tobytes()
        for each in generators
    ]


@contextmanager
def _noting_calls() -> Iterator[Calls]:
    calls: Calls = {}

    def note(frame: FrameType, event: str, result: object) -> None:
        calls[frame.f_code] = frame.f_globals

    with profiling(note):
        yield calls


def _same(first: Arrays, second: Arrays) -> bool:
    return all(_same_array(first[key], second[key]) for key in first.keys() & second.keys())


def _same_array(first: Array, second: Array) -> bool:
    if first.shape != second.shape:
        return False
    if first.dtype.hasobject:
        return _same_value(first.tolist(), second.tolist())
    if first.dtype.kind not in "fc":
        return first.tobytes() == second.tobytes()
    # Another processor, or another number of threads, may round the last digits differently.
    rounding = min(16 * float(np.finfo(first.dtype).eps), 1e-3)
    largest = float(np.abs(first[np.isfinite(first)]).max(initial=0))
    return bool(np.allclose(first, second, rtol=0, atol=rounding * largest, equal_nan=True))


def _same_value(first: object, second: object) -> bool:
    with contextlib.suppress(ValueError, RuntimeError):  # Arrays inside a structure.
        if first == second:
            return True
    # NaN, and objects that are equal only to themselves.
    return repr(first) == repr(second) or pickle.dumps(first) == pickle.dumps(second)
