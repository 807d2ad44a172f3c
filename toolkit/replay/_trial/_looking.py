"""Looking into the running program: its memory, its own generators, and a failure's operands."""

import contextlib
import gc
import hashlib
import itertools
import mmap
import random
import sys
from collections.abc import Collection, Iterator
from pathlib import Path
from types import ModuleType
from typing import Any

import numpy as np

from toolkit._generators import seed_all
from toolkit._libraries import library_of
from toolkit.datasets import Loader
from toolkit.datasets._api import handle_of
from toolkit.diagnostics._api import names_in_statement
from toolkit.replay._nan import users_frames
from toolkit.replay._oracles import Operand

_DEPTH = 3  # A generator in a helper that the model or the Trainer holds.
_MOST_ITEMS = 256
_MOST_ELEMENTS = 1 << 22

Call = tuple[int, int]  # A frame, and where in its code it stands.


def memory_in_use() -> tuple[int, ...]:
    """Return the bytes that the process has mapped, and those that PyTorch holds on the GPU."""
    statm, cuda = Path("/proc/self/statm"), sys.modules.get("torch.cuda")
    host = int(statm.read_text().split()[0]) * mmap.PAGESIZE if statm.exists() else 0
    return host, cuda.memory_allocated() if cuda and cuda.is_initialized() else 0


def reseed(seed: int) -> None:
    """Seed the global generators, and those that the program's variables lead to."""
    seed_all(seed)
    torch = sys.modules.get("torch")
    for number, thing in enumerate(_reachable(), 1):
        own = seed + (number << 16) & 0xFFFFFFFF
        if isinstance(thing, np.random.Generator):
            thing.bit_generator.state = type(thing.bit_generator)(own).state
        elif isinstance(thing, np.random.RandomState | random.Random):
            thing.seed(own)
        elif torch and isinstance(thing, torch.Generator):
            thing.manual_seed(own)


def _reachable() -> Iterator[object]:
    """The toolkit's own objects are left alone, so that the order of the data stays."""
    scopes = (scope for f in users_frames() for scope in (f.f_locals, f.f_globals))
    level, seen = [value for scope in scopes for value in scope.values()], set()
    for _ in range(_DEPTH + 1):
        things, level = level, []
        for thing in things:
            if id(thing) not in seen:
                seen.add(id(thing))
                if type(thing).__name__ in ("Generator", "RandomState", "Random"):
                    yield thing
                level += _parts(thing)[:_MOST_ITEMS]


def _parts(thing: Any) -> list[object]:
    kind = type(thing)
    if issubclass(kind, dict):
        return list(itertools.islice(dict.values(thing), _MOST_ITEMS))
    if kind in (list, tuple):
        return list(thing[:_MOST_ITEMS])
    home = thing if kind is ModuleType else sys.modules.get(kind.__module__)
    file = vars(home).get("__file__") if home else None
    if kind.__module__.startswith("torch.nn.") or (file and not library_of(file)):
        with contextlib.suppress(AttributeError):
            return list(object.__getattribute__(thing, "__dict__").values())
    return []


def variables_holding(thing: object) -> list[str]:
    """Name the program's variables, and items of its dicts, that are `thing`. Outer ones first."""

    def holds(value: object) -> bool:
        return value is thing or (issubclass(type(value), Loader) and handle_of(value) is thing)  # type: ignore[arg-type]

    scopes = [scope for f in reversed(users_frames()) for scope in (f.f_locals, f.f_globals)]
    scopes += [one for scope in scopes for one in scope.values() if type(one) is dict]
    items = (item for scope in scopes for item in itertools.islice(scope.items(), 4 * _MOST_ITEMS))
    return [name for name, value in items if holds(value) and isinstance(name, str)]


def the_tokenizer() -> Any:
    """Return the program's Hugging Face tokenizer, unless it has none or several kinds."""
    if (module := sys.modules.get("transformers.tokenization_utils_base")) is None:
        return None
    kind = module.PreTrainedTokenizerBase
    found = {
        (one.name_or_path, len(one)): one for one in gc.get_objects() if issubclass(type(one), kind)
    }
    return found.popitem()[1] if len(found) == 1 else None


def own_calls() -> set[Call]:
    return {(id(frame), frame.f_lasti) for frame in users_frames()}


def operands_of(error: BaseException, around_loop: Collection[Call]) -> tuple[Operand, ...]:
    """Digest the numbers and arrays that the user's failing statements read.

    The calls that the whole loop runs in are left out: they hold all the data in any case.
    """
    found, entry = [], error.__traceback__
    while entry is not None:
        frame = entry.tb_frame
        is_outer = (id(frame), entry.tb_lasti) in around_loop
        if not (is_outer or library_of(frame.f_code.co_filename)):
            values = {**frame.f_globals, **frame.f_locals}
            for name in sorted(names_in_statement(frame)[1] & values.keys()):
                with contextlib.suppress(Exception):  # A GPU may be out of order by now.
                    found += _operand(name, values[name])
        entry = entry.tb_next
    return tuple(found)


def _operand(name: str, value: Any) -> list[Operand]:
    torch = sys.modules.get("torch")
    if torch and isinstance(value, torch.Tensor) and not isinstance(value, torch.nn.Parameter):
        value = value.detach().flatten()[:_MOST_ELEMENTS].cpu().double().numpy()
    if not isinstance(value, int | float | np.generic | np.ndarray):
        return []
    array = np.asarray(value)
    digest = hashlib.sha256(array.flat[:_MOST_ELEMENTS].tobytes()).hexdigest()
    return [Operand(name, digest, array.size > 1)]
