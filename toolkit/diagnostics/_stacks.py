"""From live frames to a report's stack: what is shown, what folds, and what is not repeated."""

from __future__ import annotations

import collections
import itertools
import os
import sys
import types

from toolkit._libraries import library_of
from toolkit._secrets import HIDDEN
from toolkit.diagnostics import _inspection as static
from toolkit.diagnostics._inspection import MISSING
from toolkit.diagnostics._report import Options, blank_frame
from toolkit.diagnostics._source import (
    CO_OPTIMIZED,
    Formula,
    LiveFrame,
    Reference,
    SourceChanged,
    source_of,
    span_of,
)
from toolkit.diagnostics._summary import Summarizer, is_informative

TYPE_CHECKING = False
if TYPE_CHECKING:
    from collections.abc import Iterator, Sequence
    from typing import Any, TypeVar

    from toolkit.diagnostics._schema import Entry, Fold, Frame, Variable

    T = TypeVar("T")
    Found = tuple[Variable, int]  # With the identity of the value.

_MOST_REPEATS = 5
_INNER_FRAMES = 3  # This many of the user's frames have their arrays read whatever the size.
_HEAD, _TAIL = 10, 30  # The frames that a very deep stack keeps.

_MOST_VARIABLES = 60
_INNER_SCOPES = ("<lambda>", "<genexpr>", "<listcomp>", "<setcomp>", "<dictcomp>")
_PLAIN_DATA = (int, float, str, bool, bytes, list, tuple, dict, type(None))
_FUNCTION_TYPES = (
    "builtins.function",
    "builtins.builtin_function_or_method",
    "builtins.method_descriptor",
    "builtins.wrapper_descriptor",
    "builtins.cython_function_or_method",
    "numpy.ufunc",
    "numpy._ArrayFunctionDispatcher",
    "jax.ufunc",
    "jaxlib.PjitFunction",
)


def limited(frames: Sequence[T], limit: int | None) -> list[T]:
    return list(frames[limit:] if limit and limit < 0 else frames[:limit])


class StackReader:
    """Reads the stacks of one report."""

    def __init__(self, summarizer: Summarizer, options: Options) -> None:
        self._summarizer, self._options = summarizer, options

    def read(self, frames: list[LiveFrame], *, fold: bool, ends_here: bool = True) -> list[Entry]:
        """Describe a stack. Unless it `ends_here`, its last frame only passed an exception on."""
        frames = limited(frames, self._options.limit)
        folds = _folds(frames, ends_here) if fold else [""] * len(frames)
        shown = self._frames({i: live for i, live in enumerate(frames) if not folds[i]})
        if self._options.fold:
            _mark_repeats([shown[index] for index in sorted(shown)])
        entries: list[Entry] = []
        for is_folded, group in itertools.groupby(range(len(frames)), lambda i: bool(folds[i])):
            indices = list(group)
            if is_folded:
                entries.append(_fold([frames[i] for i in indices], {folds[i] for i in indices}))
            else:
                entries += [shown[index][0] for index in indices]
        return entries

    def _frames(self, frames: dict[int, LiveFrame]) -> dict[int, tuple[Frame, list[Found]]]:
        """Go innermost first: if time runs out, the frames that matter most have had it."""
        records, own = {}, 0
        for index, live in reversed(frames.items()):
            self._summarizer.reading.in_outer_frame = own >= _INNER_FRAMES
            record = _bare_frame(live)
            found = self._describe(live, record)
            record["variables"] = [variable for variable, _ in found]
            records[index] = record, found
            own += not record["library"]
        self._summarizer.reading.in_outer_frame = False
        return records

    def _describe(self, live: LiveFrame, record: Frame) -> list[Found]:
        frame, instruction, line = live.frame, live.instruction, live.line
        span = span_of(frame.f_code, instruction, line)
        source = statement = None
        try:
            if (source := source_of(frame)) and line > 0:
                statement = source.statement(frame.f_code, span)
                record["source"] = source.excerpt(span, statement)
        except SourceChanged:
            record["remark"] = "source not shown: the file has changed since it was loaded"
        if self._summarizer.guard.seconds_left() < -1:
            return []
        scope = Scope(frame, self._summarizer, self._options)
        # The toolkit's errors say it all; the values that they were made from are noise.
        is_ours = (
            library_of(record["file"]) == "toolkit" and statement and statement.is_raising(span)
        )
        if not self._options.with_vars or (self._options.fold and is_ours):
            return []
        if not (source and statement):
            return [] if record["library"] else scope.without_source()
        found = scope.used_by(statement.references, line)
        # The reason for a `raise` with nothing to show is in its condition.
        if not found and (condition := statement.condition(span)):
            record["source"] = source.guarded_excerpt(condition, statement)
            return scope.used_by(condition.references, line)
        return found


def _bare_frame(live: LiveFrame) -> Frame:
    code = live.code
    frame = blank_frame(code.co_filename, live.line, code.co_qualname)
    frame["library"] = bool(library_of(code.co_filename))
    return frame


def _folds(frames: list[LiveFrame], ends_here: bool) -> list[str]:
    """Give each frame's reason to fold, or "" to show it."""
    libraries = [library_of(live.code.co_filename) for live in frames]
    own = ""
    if all(libraries) and ends_here and not _main_is_users():
        # The user's own code may be installed: take the first package that only they can have run.
        installed = (name for name in libraries if name not in sys.stdlib_module_names)
        own = next((name for name in installed if name not in ("toolkit", "torch")), "")
    folds = ["" if name == own else "library" for name in libraries]
    visits = collections.defaultdict(list)
    for index, live in enumerate(frames):
        visits[id(live.code), live.line].append(index)
    for indices in visits.values():
        if len(indices) > _MOST_REPEATS:
            for index in indices[2:-2]:
                folds[index] = folds[index] or "recursion"
    for index in [index for index, fold in enumerate(folds) if not fold][_HEAD:-_TAIL]:
        folds[index] = "depth"
    if folds and ends_here:
        folds[-1] = ""
    return folds


def _main_is_users() -> bool:
    """Then a stack of nothing but libraries is a worker's or a thread's, and they are libraries."""
    file = static.instance_dict(sys.modules.get("__main__")).get("__file__")
    return type(file) is str and file.endswith(".py") and not library_of(file)


def _fold(frames: list[LiveFrame], reasons: set[str]) -> Fold:
    distinct = list({(id(live.code), live.line): live for live in frames}.values())
    codes = [live.code for live in distinct]
    if reasons == {"library"}:
        kind, names = "library", [library_of(code.co_filename) for code in codes]
    else:
        kind = "more" if "depth" in reasons else "recursive"
        names = [code.co_qualname for code in codes if not library_of(code.co_filename)]
    names = list(dict.fromkeys(names))
    listed = ", ".join(names[:6]) + (", ..." if len(names) > 6 else "")
    label = f"{len(frames)} {kind} frame{'s' if len(frames) > 1 else ''} in {listed}"
    return {"kind": "fold", "label": label, "frames": list(map(_bare_frame, distinct[:100]))}


def _mark_repeats(frames: list[tuple[Frame, list[Found]]]) -> None:
    """Show a value that neighbouring frames share only once.

    That is in the first of them, unless the user's innermost frame is one: it always has its
    values, because it may be all that a reader sees.
    """
    own = [index for index, (frame, _) in enumerate(frames) if not frame["library"]]
    innermost = own[-1] if own else len(frames) - 1
    runs: list[list[tuple[int, Variable]]] = []
    latest: dict[object, list[tuple[int, Variable]]] = {}
    for index, (_, found) in enumerate(frames):
        for variable, identity in found:
            text = variable["value"]
            if len(text) <= 4 or text == HIDDEN:
                continue
            key = identity if len(text) > 30 else (variable["name"], text)
            if key not in latest or latest[key][-1][0] < index - 1:
                latest[key] = []
                runs.append(latest[key])
            latest[key].append((index, variable))
    for run in runs:
        home, original = next((use for use in run if use[0] == innermost), run[0])
        for index, variable in run:
            if variable is not original:
                name = "" if variable["name"] == original["name"] else original["name"]
                side = "" if index == home else "above" if index > home else "below"
                variable["same_as"] = f"{name} {side}".strip()


# The values that a statement uses, without those that tell a reader nothing.


class Scope:
    """The variables of one frame."""

    def __init__(self, frame: types.FrameType, summarizer: Summarizer, options: Options) -> None:
        self._frame, self._code = frame, frame.f_code
        self._summarizer, self._options = summarizer, options
        self._locals = _locals_of(frame)
        # A variable that the statement does not use may still be quoted in the message.
        summarizer.redactor.search(self._locals or frame.f_globals)

    def used_by(self, references: list[Reference], line: int) -> list[Found]:
        """Describe a statement's references; of very many, those nearest to the failing `line`."""
        if len(references) > _MOST_VARIABLES:
            references = sorted(references, key=lambda reference: abs(reference.start[0] - line))
        found: dict[str, Found] = {}
        for reference in references:
            for variable, identity in self._describe(reference):
                found.setdefault(variable["name"], (variable, identity))
            if len(found) >= _MOST_VARIABLES:
                break
        return list(found.values())

    def without_source(self) -> list[Found]:
        """With no statement to go by, describe the names that the code mentions."""
        code = self._code
        found = []
        for name in dict.fromkeys([*code.co_varnames, *code.co_freevars, *code.co_names]):
            scope, value = self._look_up(name)
            if scope in ("local", "global") and not self._is_noise(name, value, scope, MISSING):
                text = self._summarizer.named(name, value)
                found.append((_variable(name, scope, text), id(value)))
            if len(found) == 12:
                break
        return found

    def _look_up(self, name: str) -> tuple[str, Any]:
        code = self._code
        if name in self._locals:
            return "local", self._locals[name]
        is_unbound = code.co_flags & CO_OPTIMIZED and name in code.co_varnames + code.co_cellvars
        # From a lambda, the enclosing function's variable would be mistaken for a global.
        is_out_of_sight = code.co_name in _INNER_SCOPES and name not in code.co_names
        if not is_unbound and not is_out_of_sight:
            frame = self._frame
            for scope, names in (("global", frame.f_globals), ("builtin", frame.f_builtins)):
                if (value := dict.get(names, name, MISSING)) is not MISSING:
                    return scope, value
        return "unknown", MISSING

    def _follow(self, reference: Reference) -> tuple[str, list[tuple[Any, Any]]]:
        """Return the scope, and the key and value of each link as far as they can be known."""
        scope, value = self._look_up(reference.name)
        if reference.is_inner and (scope != "local" or self._code.co_name not in _INNER_SCOPES):
            return "inner", []
        links: list[tuple[Any, Any]] = [] if value is MISSING else [(reference.root, value)]
        for step in reference.steps if links else ():
            try:
                key = self._key(step.key)
                read: Any = static.attribute if step.is_attribute else static.item
                value = read(value, key)
            except Exception:
                break
            if value is MISSING:
                break
            links.append((key, value))
        return scope, links

    def _key(self, key: object) -> Any:
        if isinstance(key, Formula):
            operands = [self._key(one) for one in key.operands]
            is_safe = not key.takes or all(static.is_exactly(one, key.takes) for one in operands)
            return key.function(*operands) if is_safe else MISSING
        if not isinstance(key, Reference):
            return key
        links = self._follow(key)[1]
        value = links[-1][1] if len(links) > len(key.steps) else MISSING
        is_numpy = static.module_of(type(value)) == "numpy"
        if is_numpy and static.derives_from(value, "numpy.integer", "numpy.str_"):
            return value.item()
        # A slice that the program made may hold objects with an `__index__` of their own.
        parts = value if type(value) is tuple else [value]
        return MISSING if any(type(part) is slice for part in parts) else value

    def _describe(self, reference: Reference) -> Iterator[Found]:
        scope, links = self._follow(reference)
        if scope == "unknown" and self._options.show_unknown_names:
            yield _variable(reference.root, scope, "<not found>"), 0
        if scope == "builtin" and not self._options.show_builtins:
            return
        owners = [MISSING, *(value for _, value in links)]
        worth_showing = [
            index
            for index, (key, value) in enumerate(links)
            if not self._is_noise(key, value, scope, owners[index])
        ]
        is_secret = False
        for index, (key, value) in enumerate(links):
            if index not in worth_showing:
                continue
            # All that is inside `credentials` is hidden with it.
            is_secret = self._summarizer.redactor.hides(key, value) or is_secret
            is_on_the_way = index != worth_showing[-1] and not static.is_a(value, types.ModuleType)
            if is_on_the_way and (
                value is os.environ or not is_informative(self._summarizer.handler(type(value)))
            ):
                continue
            name = reference.text(index)
            text = HIDDEN if is_secret else self._summarizer.variable(value, self._options.fold)
            if text != name:  # As for `torch.float32`.
                yield _variable(name, scope, text), id(value)

    def _is_noise(self, name: object, value: Any, scope: str, owner: Any) -> bool:
        options = self._options
        if static.is_exactly(value, _PLAIN_DATA) or (scope == "builtin" and owner is MISSING):
            return False
        if static.is_a(value, types.ModuleType):
            return not options.show_modules
        is_class = static.is_a(value, type)
        if not (is_class or type(value) is types.MethodType or _is_function(value)):
            return False
        is_global = static.is_a(owner, types.ModuleType) or (owner is MISSING and scope == "global")
        if not is_global and not is_class and _is_method(name, value, owner):
            return not options.show_bound_methods
        # `activation = relu` tells which function was chosen; `relu = relu` does not.
        own_name = _qualified_name(value)
        name = name if type(name) is str else None
        is_named_so = name == own_name.rpartition(".")[2]
        is_top_level = (is_named_so or "<" not in own_name) if is_global else name == own_name
        return is_top_level and not (options.show_classes if is_class else options.show_functions)


def _variable(name: str, scope: str, value: str) -> Variable:
    return {"name": name, "scope": scope, "value": value, "same_as": ""}


def _locals_of(frame: types.FrameType) -> dict[str, Any]:
    names = frame.f_locals
    if names is frame.f_globals:
        return {}
    if static.is_a(names, dict):
        return dict(dict.items(names))
    # Since 3.13 a function's is a proxy. Any other mapping is the program's own.
    return dict(names) if static.module_of(type(names)) == "builtins" else {}


def _is_function(value: object) -> bool:
    return callable(value) and (
        static.short_name(type(value)) in _FUNCTION_TYPES
        or "__wrapped__" in static.instance_dict(value)
    )


def _is_method(name: object, value: Any, owner: Any) -> bool:
    if type(value) is types.BuiltinFunctionType:
        bound_to = value.__self__
        return bound_to is not None and not static.is_a(bound_to, (types.ModuleType, type))
    if type(value) is types.MethodType or static.is_a(owner, type):
        return True
    return type(name) is str and static.defined_by(type(owner), name) is not None


def _qualified_name(value: Any) -> str:
    if static.is_a(value, type):
        return str(static.type_field(value, "__qualname__"))
    is_plain = static.is_exactly(value, (types.FunctionType, types.BuiltinFunctionType))
    return str(value.__qualname__) if is_plain else ""
