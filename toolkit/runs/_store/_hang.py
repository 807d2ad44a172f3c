"""Where each rank stood when it was last looked at, and which ranks the others waited for."""

import codecs
import contextlib
import json
import linecache
import os
import re
import sys
import traceback
from collections import Counter, defaultdict
from collections.abc import Iterable, Mapping
from pathlib import Path, PurePath
from types import FrameType
from typing import Any, Literal, NamedTuple

from toolkit._libraries import library_of
from toolkit._run_record import write_json
from toolkit._secrets import redact
from toolkit.runs._store._folder import RunFolder, discard
from toolkit.runs._store._positions import RankPosition

Occasion = Literal["look", "stall", "stop", "crash"]

_MOST_LINES = 100
_CALLS_KEPT = 16  # For each process group.
# In these all ranks must pass the same shapes. A gather or an all-to-all may be uneven.
_EVEN_CALLS = ("all_reduce", "broadcast")
_LEAST_STILL_SECONDS = 1.0
_LEAST_STILL_STEPS = 5
# The calls in which a rank waits for others, by the end of the file's path.
_WAITING_FILES = (
    "torch/distributed/distributed_c10d.py",
    "torch/distributed/rendezvous.py",
    "torch/distributed/_functional_collectives.py",
    "torch/nn/parallel/distributed.py",
    "torch/autograd/graph.py",  # Gradients are exchanged inside the backward pass.
    "torch/autograd/__init__.py",
    "jax/experimental/multihost_utils.py",
)
_WAITING_FUNCTIONS = {("_writer.py", "_meet"), ("_stopping.py", "_wait_for")}
_WAITING_FUNCTIONS.add(("_checkpoints.py", "_meet"))  # In the stacks of version 2.


class StackLine(NamedTuple):
    file: str
    line: int
    function: str
    source: str = ""

    def __str__(self) -> str:
        place = f"{PurePath(self.file).name}:{self.line} in {self.function}"
        return f"{place}: {self.source}" if self.source else place


class Collective(NamedTuple):
    """One entry of PyTorch's flight recorder. `number` counts the calls in its process group."""

    group: str
    number: int
    name: str
    inputs: str


class StackSample(NamedTuple):
    """`stack` is that of the thread which runs the loop, outermost first.

    Attributes:
        idle: The seconds since the rank's last progress.
        usual: The mean seconds between two signs of progress until then.
        collectives: The last few of each process group, where PyTorch has recorded them.
    """

    occasion: Occasion
    time: float
    idle: float
    usual: float
    step: int
    stack: list[StackLine]
    collectives: list[Collective]

    @property
    def stood_still(self) -> bool:
        least = max(_LEAST_STILL_SECONDS, _LEAST_STILL_STEPS * self.usual)
        return self.occasion == "stall" or self.idle > least

    @property
    def own_line(self) -> StackLine | None:
        """The innermost line of the user's own code, or else the innermost."""
        own = [line for line in self.stack if not library_of(line.file)]
        return next(reversed(own or self.stack), None)


def stack_of(frame: FrameType | None) -> list[StackLine]:
    walked = traceback.walk_stack(frame) if frame else ()
    places = [(f.f_code.co_filename, line, f.f_code.co_name) for f, line in walked]
    return _with_source(reversed(places[:_MOST_LINES]))


def _with_source(places: Iterable[tuple[str, int, str]]) -> list[StackLine]:
    stack = [StackLine(file, line or 0, function) for file, line, function in places]
    for at, line in enumerate(stack):
        if not library_of(line.file):
            source = linecache.getline(line.file, line.line).strip()
            stack[at] = line._replace(source=redact(source, is_code=True))
    return stack


def recent_collectives() -> list[Collective]:
    """Ask PyTorch's flight recorders, which are not public and differ between versions."""
    library = sys.modules.get("torch._C._distributed_c10d")
    groups: dict[str, list[Collective]] = {}
    for dump in ("_dump_fr_trace_json", "_dump_nccl_trace_json") if library else ():
        with contextlib.suppress(Exception):
            for entry in json.loads(getattr(library, dump)()).get("entries", ()):
                if not entry["is_p2p"]:
                    call = _collective(entry)
                    groups.setdefault(call.group, []).append(call)
    return [call for calls in groups.values() for call in calls[-_CALLS_KEPT:]]


def _collective(entry: dict[str, Any]) -> Collective:
    backend, _, name = entry["profiling_name"].partition(":")
    tensors = zip(entry["input_dtypes"], entry["input_sizes"], strict=False)
    inputs = ", ".join(f"{dtype}{shape}" for dtype, shape in tensors) if name in _EVEN_CALLS else ""
    group = f"{entry['process_group'][0]} ({backend})"
    return Collective(group, entry["collective_seq_id"], name, inputs)


def stack_in_dump(dump: str, thread: int) -> list[StackLine]:
    """Read one thread's stack from what `faulthandler` wrote, in which all but ASCII is escaped."""
    own = dump.partition(f"hread 0x{thread:016x}")[2].partition("\n\n")[0]
    text = codecs.decode(own.encode(), "raw_unicode_escape", "replace")
    text = re.sub(r"\\x([0-9a-f]{2})", lambda match: chr(int(match[1], 16)), text)
    found = re.findall(r'File "(.*)", line (\d+) in (.*)', text)
    return _with_source((file, int(line), function) for file, line, function in reversed(found))


def is_waiting(stack: list[StackLine]) -> bool:
    """Tell whether the stack ends in a call that returns only when other ranks make it too."""
    return any(
        line.file.endswith(_WAITING_FILES)
        or (PurePath(line.file).name, line.function) in _WAITING_FUNCTIONS
        for line in stack[-1:]
    )


def save_sample(folder: RunFolder, rank: int, sample: StackSample) -> None:
    with contextlib.suppress(OSError):
        write_json(_path(folder, rank), sample)


def forget_sample(folder: RunFolder, rank: int) -> None:
    discard(_path(folder, rank))


def read_sample(folder: RunFolder, rank: int) -> StackSample | None:
    try:
        found = StackSample(*json.loads(_path(folder, rank).read_bytes()))
    except (OSError, ValueError):
        return None
    stack, calls = map(StackLine._make, found.stack), map(Collective._make, found.collectives)
    return found._replace(stack=list(stack), collectives=list(calls))


def sample_versions(folder: RunFolder) -> dict[str, int]:
    """Return something that changes for each sample that is written anew."""
    with contextlib.suppress(OSError), os.scandir(_path(folder, 0).parent) as files:
        return {file.name: file.inode() for file in files if file.name.endswith(".json")}
    return {}


def _path(folder: RunFolder, rank: int) -> Path:
    return folder.live / f"stacks/rank{rank}.json"


_MOST_RANGES = 8


class Hang(NamedTuple):
    """`awaited` is empty where nothing sets a rank apart. `evidence` says how it is known."""

    awaited: list[int]
    evidence: str


def find_hang(
    samples: Mapping[int, StackSample], positions: Mapping[int, RankPosition]
) -> Hang | None:
    """Judge the ranks in `positions`. Returns None if none of several was seen to stand still."""
    if len(positions) < 2 or not any(seen.stood_still for seen in samples.values()):
        return None
    waiting = {rank for rank, seen in samples.items() if is_waiting(seen.stack)}
    elsewhere = sorted(set(samples) - waiting)
    if recorded := _by_flight_recorder(samples, elsewhere):
        return recorded
    silent = sorted(set(positions) - set(samples))
    # NCCL only queues a collective. A rank then waits wherever it next needs a value, so one that
    # stands elsewhere is no suspect, and one in a backward pass may well be stuck by itself.
    is_queued = any("nccl" in c.group for seen in samples.values() for c in seen.collectives)
    places = Counter(seen.stack[-1][:2] for seen in samples.values() if seen.stack)
    if (is_queued or len(elsewhere) > len(waiting)) and len(places) == 2:
        (usual, most), (_, fewest) = places.most_common()
        if most > fewest and not silent:
            apart = [r for r, seen in samples.items() if seen.stack and seen.stack[-1][:2] != usual]
            return Hang(sorted(apart), "All others stood at one and the same line.")
    if waiting and elsewhere and not is_queued:
        return Hang(elsewhere, f"{name_ranks(waiting)} stood in a call that needs all ranks.")
    if waiting and silent and not elsewhere:
        return Hang(silent, "All others stood in a call that needs all ranks.")
    if behind := laggards(positions):
        return Hang(behind, "The others had come further.")
    return Hang([], "Cannot tell which rank was waited for: all had come equally far.")


def laggards(positions: Mapping[int, RankPosition]) -> list[int]:
    """Return the ranks that are furthest behind, unless all have come equally far."""
    # Steps will not do where there are batches: many loops log on rank 0 only.
    marks = {rank: {m.loader: m for m in at.loaders} for rank, at in positions.items()}
    loaders = sorted(set.intersection(*map(set, marks.values())))
    reached: dict[int, list[tuple[int, ...]]] = {
        rank: [(*own[name].address[:2], own[name].stage != "fetching") for name in loaders]
        for rank, own in marks.items()
    }
    if not loaders and all(at.step for at in positions.values()):
        reached = {rank: [(at.step or 0,)] for rank, at in positions.items()}
    least = min(reached.values())
    behind = sorted(rank for rank in reached if reached[rank] == least)
    return behind if len(behind) < len(reached) else []


def name_ranks(ranks: Iterable[int]) -> str:
    """Write `rank 3`, or `ranks 0-2, 4-511`."""
    ordered, spans = sorted(ranks), list[list[int]]()
    for rank in ordered:
        if spans and spans[-1][1] == rank - 1:
            spans[-1][1] = rank
        else:
            spans.append([rank, rank])
    words = ", ".join(str(a) if a == b else f"{a}-{b}" for a, b in spans[:_MOST_RANGES])
    more = f", ... ({len(ordered)} in all)" if len(spans) > _MOST_RANGES else ""
    return f"rank{'s' * (len(ordered) > 1)} {words}{more}"


def _by_flight_recorder(samples: Mapping[int, StackSample], elsewhere: list[int]) -> Hang | None:
    calls: dict[tuple[str, int], dict[int, Collective]] = defaultdict(dict)
    latest: dict[str, dict[int, int]] = defaultdict(dict)
    for rank, seen in samples.items():
        for call in seen.collectives:
            calls[call.group, call.number][rank] = call
            latest[call.group][rank] = call.number
    for _, made in sorted(calls.items()):
        if mismatch := _mismatch(made):
            return mismatch
    missed: dict[int, tuple[str, int]] = {}
    ahead: set[int] = set()
    for group, numbers in latest.items():
        least = min(numbers.values())
        ahead |= {rank for rank in numbers if numbers[rank] > least}
        if least < max(numbers.values()):
            missed |= {rank: (group, least + 1) for rank in numbers if numbers[rank] == least}
    # A rank that is behind in one group may itself be waiting in another.
    awaited = sorted(rank for rank in missed if rank not in ahead)
    awaited = [rank for rank in awaited if rank in elsewhere] or awaited
    if not awaited:
        return None
    group, number = missed[awaited[0]]
    # The others may have queued so many since then that this one is no longer kept.
    first = next(iter(calls[group, number].values()), None)
    words = f"{name_ranks(awaited)} never called {_place(group, number)}"
    return Hang(awaited, f"{words}, {_spelt(first)}." if first else f"{words}.")


def _mismatch(made: Mapping[int, Collective]) -> Hang | None:
    kinds = Counter(map(_spelt, made.values())).most_common()
    if len(kinds) < 2:
        return None
    callers = {kind: [r for r in made if _spelt(made[r]) == kind] for kind, _ in kinds}
    told = "; ".join(f"{name_ranks(callers[kind])} called {kind}" for kind, _ in kinds[:4])
    words = f"The ranks did not match in {_place(*next(iter(made.values()))[:2])}: {told}."
    if kinds[0][1] == kinds[1][1]:
        return Hang([], f"{words} Cannot tell which is right.")
    return Hang(sorted(set(made) - set(callers[kinds[0][0]])), words)


def _place(group: str, number: int) -> str:
    return f"collective {number} of the process group {group}"


def _spelt(call: Collective) -> str:
    return f"{call.name} of {call.inputs}" if call.inputs else call.name
