"""NumPy: it reports floating-point errors but shows no operations, so statements stand for them.

From the first error on, the user's lines are traced, to follow what becomes of the bad values.
"""

from __future__ import annotations

import contextlib
import functools
import itertools
import re
import sys
import time
import warnings
import weakref
from collections.abc import Callable
from dataclasses import dataclass, field, replace
from types import FrameType
from typing import Any

import numpy as np

from toolkit.diagnostics._api import names_in_statement, summarize
from toolkit.replay._nan._frames import is_users, users_frames, users_variables, values_inside
from toolkit.replay._nan._ledger import Ledger, Operation
from toolkit.replay._nan._origin import NanOrigin
from toolkit.replay._nan._shadow import Mask, Memory

_KINDS = (np.ndarray, np.inexact, float)
# The keys of `np.seterr`, by the first word of NumPy's message.
_ERRORS = {"invalid": "invalid", "divide": "divide", "overflow": "over"}


@dataclass
class _Statement:
    """The statement that a frame is running."""

    where: NanOrigin
    lines: range
    names: set[str]  # The variables and attributes that it reads or assigns to.
    named: dict[str, Any]  # The values that it reads, as it began.
    old: list[Any]  # The values of all its names, as it began.
    tainted: set[int]  # Of these, the ones that were bad for a known cause.
    returned: list[Any] = field(default_factory=list)  # What its calls gave it.
    errors: list[NanOrigin] = field(default_factory=list)


class NumpyWatcher:
    def __init__(self) -> None:
        self._arrays = NumpyArrays()
        self.ledger = Ledger(self._arrays)
        self._statements: dict[FrameType, _Statement] = {}
        self._harmless: set[tuple[str, int]] = set()  # Lines whose error once came to nothing.

    def start(self, undo: contextlib.ExitStack) -> None:
        self._modes: dict[str, Any] = dict(np.geterr())
        if {"call", "log"} & set(self._modes.values()):
            raise RuntimeError("the program has its own np.seterrcall")
        self._arrays.note_weights(np.ndarray)
        logged: Any = {key: "log" for key in _ERRORS.values() if self._modes[key] != "raise"}
        undo.callback(np.seterrcall, np.seterrcall(self))
        undo.callback(np.seterr, **np.seterr(**logged))
        undo.callback(self._stop_tracing)

    def origin(self) -> NanOrigin | None:
        for frame in users_frames()[:1]:
            statement = self._statements.get(frame)
            if statement and statement.errors:  # As in `log(loss=np.log(x).mean())`.
                self.ledger.last_result_at = time.monotonic_ns()
                return _chosen_error(statement)
            if statement:
                where = functools.partial(replace, statement.where)
                known = [one for one in self._inputs(statement) if self._has_cause(one)]
                operation = Operation(origin=where, inputs=known, outputs=[])
                self.ledger.note_read(operation, only_nan=True)
        cause = self.ledger.culprit()
        return cause.final_origin() if cause else self._from_outside()

    def _from_outside(self) -> NanOrigin | None:
        """NumPy says nothing when it only passes a NaN on, so look at who holds one now."""
        holders = {
            name: one
            for name, one in users_variables(_KINDS).items()
            if self._has_nan(one) and not self._has_cause(one)
        }
        arrays = {name: one for name, one in holders.items() if np.ndim(one)}
        named = {n for frame in users_frames()[:1] for n in self._begin(frame).named}
        if not arrays or (len(arrays) == len(holders) and not named & set(arrays)):
            return None
        weights = next(filter(None, (self._arrays.holder(one)() for one in arrays.values())), None)
        remark = "NumPy reported no operation that made it. One inside `np.errstate` is not seen."
        return NanOrigin(
            kind="weights" if weights else "data",
            operation="",
            file="",
            line=0,
            holder=weights,
            inputs=_summaries(arrays),
            remarks=[] if weights else [remark],
        )

    def write(self, message: str) -> None:
        """Take NumPy's log of an error, such as "Warning: overflow encountered in exp"."""
        text = message.removeprefix("Warning: ").strip()
        key = _ERRORS.get(text.partition(" ")[0])
        with self.ledger.quietly():
            self._note_error(text.rpartition(" ")[2], is_nan=key == "invalid")
        if self._modes.get(key or "") != "ignore":
            warnings.warn(text, RuntimeWarning, stacklevel=2)

    def _note_error(self, operation: str, *, is_nan: bool) -> None:
        if not (frames := users_frames()):
            return
        if sys.gettrace() not in (None, self._on_call):
            raise RuntimeError("a debugger or a coverage tool is tracing the program")
        for frame in frames:
            if frame not in self._statements:
                self._statements[frame] = self._begin(frame)
                frame.f_trace = self._on_event
        statement = self._statements[frames[0]]
        error = replace(statement.where, operation=operation, line=frames[0].f_lineno)
        value: Any = "NaN" if is_nan else "infinity"
        if len(statement.errors) < 10:
            statement.errors.append(replace(error, value=value, inputs=_summaries(statement.named)))
        sys.settrace(self._on_call)

    def _stop_tracing(self) -> None:
        if sys.gettrace() == self._on_call:
            sys.settrace(None)
        for frame in self._statements:
            frame.f_trace = None
        self._statements.clear()

    def _on_call(self, frame: FrameType, event: str, argument: object) -> Any:
        return self._on_event if is_users(frame.f_code.co_filename) else None

    def _on_event(self, frame: FrameType, event: str, argument: object) -> Any:
        statement = self._statements.get(frame)
        # Python reports each line of a long statement, and each turn of a comprehension.
        is_within = event == "line" and statement and frame.f_lineno in statement.lines
        if event == "exception" or is_within:
            return self._on_event
        with self.ledger.quietly():
            returned = list(_floats({"": argument}).values()) if event == "return" else []
            if statement:
                self._finish(frame, self._statements.pop(frame), returned)
            if event == "line":
                self._statements[frame] = self._begin(frame)
            elif returned:
                callers = filter(None, map(self._statements.get, users_frames()))
                for caller in itertools.islice(callers, 1):
                    caller.returned += filter(self._has_cause, returned)
        return self._on_event

    def _begin(self, frame: FrameType) -> _Statement:
        lines, read, assigned = names_in_statement(frame)
        named, names = _values_of(read, frame), read | assigned
        where = NanOrigin(operation="", file=frame.f_code.co_filename, line=frame.f_lineno)
        tainted = {id(one) for one in named.values() if self._has_cause(one)}
        return _Statement(
            where, lines, names, named, list(_values_of(names, frame).values()), tainted
        )

    def _finish(self, frame: FrameType, statement: _Statement, returned: list[Any]) -> None:
        """Record the statement as one operation, from the values it had to those it has now."""
        if not (statement.errors or statement.tainted or statement.returned):
            return
        now = [*_values_of(statement.names, frame).values(), *returned]
        old = {id(one) for one in [*statement.old, *statement.returned]}
        outputs = [one for one in now if id(one) not in old]
        if not outputs:  # It may have changed an array in place.
            outputs = [one for one in now if not self._has_cause(one) and self._is_bad(one)]
        inputs = [one for one in self._inputs(statement) if all(one is not o for o in outputs)]
        where = _chosen_error(statement) if statement.errors else statement.where
        if statement.errors and not any(map(self._is_bad, outputs)):
            self._harmless.add((where.file, where.line))
        elif statement.errors and (where.file, where.line) not in self._harmless:
            if any(map(self._has_nan, inputs)):
                remark = "The statement's inputs held a NaN as well."
                where, inputs = replace(where, remarks=[*where.remarks, remark]), []
        elif not any(map(self._is_bad, inputs)):
            outputs = [one for one in outputs if statement.errors or not self._is_bad(one)]
        self.ledger.record(Operation(origin=lambda: where, inputs=inputs, outputs=outputs))
        self.ledger.note_scalars(outputs)

    def _inputs(self, statement: _Statement) -> list[Any]:
        return [*statement.named.values(), *statement.returned]

    def _has_cause(self, array: Any) -> bool:
        return self._arrays.memory(array) in self.ledger.shadow

    def _is_bad(self, array: Any) -> bool:
        return self._arrays.bad_elements(array) is not None

    def _has_nan(self, array: Any) -> bool:
        bad = self._arrays.bad_elements(array) if is_float(array) else None
        return bool(bad and bad[0].any())


def _chosen_error(statement: _Statement) -> NanOrigin:
    first = statement.errors[0]
    error = next((one for one in statement.errors if one.value == "NaN"), first)
    remarks = [f"Before that, `{first.operation}` in the same statement made an infinity."]
    return error if error is first else replace(error, remarks=remarks)


def _values_of(names: set[str], frame: FrameType) -> dict[str, Any]:
    variables = {**frame.f_globals, **frame.f_locals}
    found = _floats({name: variables[name] for name in sorted(names) if name in variables})
    return {
        spelling: value
        for spelling, value in found.items()
        if names.issuperset(re.findall(r"\.(\w+)", spelling)[:1])
    }


def _floats(variables: dict[str, object]) -> dict[str, Any]:
    found = values_inside(variables, _KINDS, depth=2)
    return {name: value for name, value in found.items() if is_float(value)}


def _summaries(named: dict[str, Any]) -> list[str]:
    return [f"{name} = {summarize(value)}" for name, value in list(named.items())[:6]]


def is_float(value: Any) -> bool:
    """Small floats such as bfloat16 are no subtypes of NumPy's."""
    name = getattr(getattr(value, "dtype", None), "name", type(value).__name__)
    return "float" in name.replace("float0", "") or "complex" in name


class NumpyArrays:
    def __init__(self) -> None:
        self._bad_at_start: list[tuple[weakref.ref[Any], str]] = []

    def note_weights(self, kind: type) -> None:
        """Remember which of the program's arrays are bad already, and their names."""
        for name, array in users_variables((kind,)).items():
            if is_float(array) and not isinstance(array, np.memmap) and self.bad_elements(array):
                self._bad_at_start.append((weakref.ref(self.memory(array).owner), name))

    def note_copy(self, array: Any, copy: Any) -> None:
        if name := self.holder(array)():
            self._bad_at_start.append((weakref.ref(copy), name))

    def bad_elements(self, array: Any) -> tuple[Mask, Mask] | None:
        if hasattr(array, "is_deleted") and array.is_deleted():
            return None
        values = np.asarray(array)
        with np.errstate(all="ignore"):
            if np.isfinite(values).all():
                return None
            return np.asarray(np.isnan(values)), np.asarray(np.isinf(values))

    def memory(self, array: Any) -> Memory:
        base = array.base if isinstance(array, np.ndarray) else None
        if not (isinstance(base, np.ndarray) and base.flags.forc and base.dtype == array.dtype):
            return Memory(array, np.size(array), np.shape(array))
        strides = tuple(stride // array.itemsize for stride in array.strides)
        offset = (array.ctypes.data - base.ctypes.data) // array.itemsize
        return Memory(base, base.size, array.shape, strides, offset)

    def filled(self, array: Any, mask: Mask, value: float) -> Any:
        copy = np.array(array, getattr(array, "dtype", None))
        copy[mask] = value
        return copy

    def holder(self, array: Any) -> Callable[[], str | None]:
        owner = self.memory(array).owner
        name = next((name for held, name in self._bad_at_start if held() is owner), None)
        return lambda: name
