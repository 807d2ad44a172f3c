"""A value as a short text, by its type, and without its credentials."""

from __future__ import annotations

import collections
import functools
import itertools
import math
import os
import re
import sys
import time
import types

from toolkit._errors import ToolkitTypeError
from toolkit._secrets import (
    HIDDEN,
    has_letters_and_digits,
    hide_known,
    hide_secrets,
    is_secret,
    known_secrets,
    spellings,
)
from toolkit.diagnostics import _arrays
from toolkit.diagnostics import _inspection as static
from toolkit.diagnostics._arrays import ArrayBudget, holds_lost_array
from toolkit.diagnostics._inspection import Guard, Unavailable
from toolkit.diagnostics._report import Options

TYPE_CHECKING = False
if TYPE_CHECKING:
    from collections.abc import Callable, Iterable, Mapping
    from typing import Any

    from toolkit.diagnostics._schema import Chain, Frame

    # Takes the value and the number of characters to aim for.
    Handler = Callable[["Summarizer", Any, int], str]

WIDTH = 400
LEAST_ROOM = 30  # With less than this, a container shows only its size.
SCALARS = (bool, float, complex, range, type(None), type(Ellipsis))
_NARROW, _ROOM_FOR_LONG_VALUES = 60, 6000

_MOST_ITEMS_SEARCHED = 2000
_SECONDS_TO_SEARCH = 0.3

_BULKY = 100_000  # A repr over this many items could hold the GIL for long.
_SIZED = (list, tuple, dict, set, collections.deque)

_registered: dict[int | str, tuple[object, Callable[[Any], str]]] = {}


class Summarizer:
    """Summarises the values of one report."""

    def __init__(self, guard: Guard, redactor: Redactor) -> None:
        self.guard, self.redactor = guard, redactor
        self.reading = ArrayBudget(guard)
        self._handlers: dict[int, Handler] = {}
        self._done: dict[tuple[int, int, bool], tuple[object, str]] = {}
        self._with_nan: set[int] = set()
        self._open: set[int] = set()
        self._long: dict[int, int] = {}  # The length of each long variable so far, by identity.

    @property
    def depth(self) -> int:
        return len(self._open)

    def named(self, name: object, value: object, room: int = WIDTH) -> str:
        return HIDDEN if self.redactor.hides(name, value) else self.text(value, room)

    def variable(self, value: object, fold: bool) -> str:
        """Describe a variable; briefly, once the report has many long ones."""
        is_full = id(value) not in self._long and sum(self._long.values()) > _ROOM_FOR_LONG_VALUES
        if fold and is_full:
            return self.text(value, _NARROW)
        text = self.text(value)
        if len(text) > 2 * _NARROW:
            self._long[id(value)] = len(text)
        return text

    def text(self, value: object, room: int = WIDTH) -> str:
        if static.is_exactly(value, SCALARS):
            return repr(value)
        if id(value) in self._open:
            return "..."
        key = id(value), room, False
        if key not in self._done:  # What was read in full also serves an outer frame.
            key = id(value), room, self.reading.in_outer_frame
        if key not in self._done:
            self._open.add(id(value))
            nans_before = self.reading.nans_seen
            try:
                text = self.handler(type(value))(self, value, room)
            except Exception:
                text = f"<{static.class_name(value)}>"
            self._open.discard(id(value))
            if self.reading.nans_seen > nans_before:
                self._with_nan.add(id(value))
            self._done[key] = value, text
        return self._done[key][1]

    def holds_nan(self, value: Any) -> bool:
        if static.is_a(value, float):
            return math.isnan(value)
        if not static.derives_from(value, "numpy.ndarray", "torch.Tensor", "jaxlib.ArrayImpl"):
            return False
        self.text(value)
        return id(value) in self._with_nan

    def foreign(self, function: Callable[[Any], object], value: object, room: int) -> str:
        """Ask the program's own code; if it fails, show what the object stores."""
        self.redactor.search(static.fields(value))
        try:
            # PyTorch's own modules print no weights, and under FSDP all of theirs may be freed.
            is_torchs = static.module_of(type(value)).startswith("torch.nn.")
            if not is_torchs and holds_lost_array(value):
                raise Unavailable("skipped")
            text = self.guard.ask(function, value)
        except Unavailable as reason:
            return f"{self.attributes(value, room)} (repr {reason})"
        text = self.redactor.by_form(text[: room + 1000])
        text = re.sub(r" at 0x[0-9a-fA-F]{8,}", "", re.sub(r"\s*\n\s*", " ", text))
        text, room = static.without_private(text), max(room, 80)
        return text if len(text) <= room else text[:room] + "..."

    def listing(self, pairs: Iterable[tuple[str, object, object]], count: int, room: int) -> str:
        """Join (label, name, value) items until the room is used up."""
        parts: list[str] = []
        left = room
        # Each level gets less room than the last, which bounds the depth.
        share = room * 2 // 3 if count > 1 else room - LEAST_ROOM
        for label, name, value in pairs if room >= LEAST_ROOM else ():
            parts.append(label + self.named(name, value, share))
            left -= len(parts[-1]) + 2
            if left <= 0 or (count > 50 and len(parts) == 10 and room <= WIDTH):
                break
        return ", ".join([*parts, "..."] if len(parts) < count else parts)

    def keywords(self, named: Iterable[tuple[Any, Any]], count: int, room: int) -> str:
        pairs = list(itertools.islice(named, 100))
        return self.listing(((f"{k}=", k, v) for k, v in pairs if type(k) is str), count, room)

    def attributes(self, value: Any, room: int) -> str:
        stored = itertools.islice(static.fields(value).items(), 100)
        public = [(name, one) for name, one in stored if type(name) is str and name[:1] != "_"]
        inside, name = self.keywords(public, len(public), room // 3), static.class_name(value)
        return f"<{name} {inside}>" if inside.strip(".") else f"<{name}>"

    def handler(self, cls: type) -> Handler:
        if id(cls) not in self._handlers:
            self._handlers[id(cls)] = _handler_for(cls)
        return self._handlers[id(cls)]


# Summaries of lists, dicts and their kin, read through the built-in base class.


def _sequence(base: Any, brackets: str, out: Summarizer, value: Any, room: int) -> str:
    count = base.__len__(value)
    if base is set and not count:
        return f"{static.class_name(value)}()"
    items = list(itertools.islice(base.__iter__(value), room // 3 + 1))
    # In ("password", x) and ["--password", x], one item names the next.
    is_pair = count == 2 and base is tuple
    names = [one if type(one) is str and (is_pair or one[:2] == "--") else None for one in items]
    pairs = (("", name, one) for name, one in zip([None, *names], items, strict=False))
    inside = out.listing(pairs, count, room) + ("," if count == 1 and base is tuple else "")
    text = _named(value, base, f"{brackets[0]}{inside}{brackets[1]}")
    return text + _remainder(out, inside, enumerate(base.__iter__(value)), count)


def _view(out: Summarizer, value: Any, room: int) -> str:
    builtin = static.type_field(type(value), "__mro__")[-2]
    return _sequence(builtin, "[]", out, value, room)


def _dictionary(out: Summarizer, value: Any, room: int) -> str:
    count = dict.__len__(value)
    inside = _entries(out, dict.items(value), count, room)
    return _named(value, dict, f"{{{inside}}}") + _remainder(out, inside, dict.items(value), count)


def _environment(out: Summarizer, value: Any, room: int) -> str:
    return f"environ({out.text(dict(value), room)})"


def _wrapper(out: Summarizer, value: Any, room: int) -> str:
    return f"{static.class_name(value)}({out.text(static.attribute(value, 'data'), room)})"


def _arrays_by_key(out: Summarizer, value: Any, room: int) -> str:
    tag = static.attribute(value, "tag")
    label = f"{out.text(tag)}, " if type(tag) is str else ""
    inside = _entries(out, value.items(), len(value), room * 2)
    return f"{static.class_name(value)}({label}{{{inside}}})"


def _entries(out: Summarizer, items: Iterable[tuple[Any, Any]], count: int, room: int) -> str:
    first = list(itertools.islice(items, room // 6 + 1))
    pairs = ((f"{out.text(key, room // 4)}: ", key, one) for key, one in first)
    return out.listing(pairs, count, room)


def _named(value: object, base: type, text: str) -> str:
    is_literal = type(value) is base and base in (list, tuple, dict, set)
    return text if is_literal else f"{static.class_name(value)}({text})"


def _remainder(out: Summarizer, shown: str, items: Iterable[tuple[Any, Any]], count: int) -> str:
    """Of a container that was cut short, give the size, and the first items that hold a NaN."""
    if not shown.endswith("..."):
        return ""
    keys: list[str] = []
    if out.depth == 1 and not out.reading.in_outer_frame:
        deadline = time.monotonic() + min(_SECONDS_TO_SEARCH, out.guard.seconds_left() / 4)
        for key, one in list(itertools.islice(items, _MOST_ITEMS_SEARCHED)):
            if len(keys) > 3 or time.monotonic() > deadline:
                break
            if out.holds_nan(one):
                keys.append(f"[{out.text(key, LEAST_ROOM)}]" if len(keys) < 3 else "...")
    nans = f"; NaN in {', '.join(keys)}" if keys else ""
    return f" ({count:,} item{'s' if count != 1 else ''}{nans})"


# How each type of value is summarised.


def register_summary(type_or_name: type | str, function: Callable[[Any], str]) -> None:
    """Show values of a type and its subclasses as `function(value)`.

    A name is `"package.Class"`, with or without the modules between, and imports nothing.
    """
    if not isinstance(type_or_name, type | str) or not callable(function):
        raise ToolkitTypeError(
            "register_summary takes a class or its name, then a function from a value to text; "
            f"found {type_or_name!r} and {function!r}."
        )
    key = type_or_name.replace(":", ".") if isinstance(type_or_name, str) else id(type_or_name)
    _registered[key] = type_or_name, function  # Holding the class keeps its id its own.


def _handler_for(cls: type) -> Handler:
    bases = static.type_field(cls, "__mro__")
    for base in bases if _registered else ():
        name = static.type_field(base, "__qualname__")
        for key in (id(base), f"{static.module_of(base)}.{name}", static.short_name(base), name):
            if key in _registered:
                return functools.partial(_by_function, _registered[key][1])
    if any(static.short_name(base) == "enum.Enum" for base in bases):
        return _own_repr
    for base in bases:
        if handler := _HANDLERS.get(static.short_name(base)):
            # A subclass of `str` may have its own repr so as to mask itself.
            if base is str and static.defined_by(cls, "__repr__") is not str:
                return _own_repr
            is_record = issubclass(cls, tuple) and static.defined_by(cls, "_fields")
            return _named_tuple if is_record else handler
    method = static.class_attribute(cls, "__repr__")
    if method is vars(object)["__repr__"]:
        return Summarizer.attributes
    # A generated repr would print every tensor inside in full.
    generated = static.instance_dict(method).get("__wrapped__")
    is_generated = (
        type(generated) is types.FunctionType and generated.__code__.co_filename[0] == "<"
    )
    is_dataclass = static.defined_by(cls, "__dataclass_fields__")
    return _dataclass if is_dataclass and is_generated else _by_repr


def is_informative(handler: Handler) -> bool:
    """Tell whether a summary says more about a value than a list of its parts would."""
    return handler not in (Summarizer.attributes, _torch_module)


def _by_function(function: Callable[[Any], str], out: Summarizer, value: Any, room: int) -> str:
    return out.foreign(function, value, room)


_own_repr = functools.partial(_by_function, repr)


def _by_repr(out: Summarizer, value: Any, room: int) -> str:
    stored = list(itertools.islice(static.fields(value).values(), 200))
    is_bulky = any(static.is_exactly(one, _SIZED) and len(one) > _BULKY for one in stored)
    # A repr prints the tensors that its object holds, however deep, and so reads them.
    may_read_device = (
        not out.reading.read_devices
        and ("torch" in sys.modules or "jax" in sys.modules)
        and not all(static.is_exactly(one, (*SCALARS, int, str)) for one in stored)
    )
    return (Summarizer.attributes if is_bulky or may_read_device else _own_repr)(out, value, room)


def _record(out: Summarizer, value: Any, named: Iterable[tuple[str, Any]], room: int) -> str:
    pairs = [(name, one) for name, one in named if one is not static.MISSING]
    return f"{static.class_name(value)}({out.keywords(pairs, len(pairs), room)})"


def _dataclass(out: Summarizer, value: Any, room: int) -> str:
    declared = static.class_attribute(type(value), "__dataclass_fields__").values()
    names = [field.name for field in declared if field.repr]
    return _record(out, value, ((name, static.attribute(value, name)) for name in names), room)


def _named_tuple(out: Summarizer, value: Any, room: int) -> str:
    names = static.class_attribute(type(value), "_fields")
    return _record(out, value, zip(names, tuple.__iter__(value), strict=False), room)


def _namespace(out: Summarizer, value: Any, room: int) -> str:
    return _record(out, value, static.fields(value).items(), room)


def _integer(out: Summarizer, value: Any, room: int) -> str:
    bits = int.bit_length(value)
    return int.__repr__(value) if bits < 1000 else f"<int of {bits:,} bits>"


def _numpy_number(out: Summarizer, value: Any, room: int) -> str:
    return repr(value) if static.module_of(type(value)) == "numpy" else _own_repr(out, value, room)


def _string(base: Any, out: Summarizer, value: Any, room: int) -> str:
    room, length = max(room, 60), base.__len__(value)
    # Credentials are looked for beyond the cut, which might leave too little to recognise.
    text = out.redactor.by_form(repr(base.__getitem__(value, slice(room + 1000))))
    return text if len(text) <= room else f"{text[:room]}... (length {length:,})"


def _exception(out: Summarizer, value: Any, room: int) -> str:
    arguments = vars(BaseException)["args"].__get__(value)
    inside = out.listing((("", None, one) for one in arguments), len(arguments), room // 2)
    return f"{static.exception_name(type(value))}({inside})"


def _class(out: Summarizer, value: Any, room: int) -> str:
    name = static.public_name(static.module_of(value), static.type_field(value, "__qualname__"))
    return f"<class {name}>"


def _function(out: Summarizer, value: Any, room: int) -> str:
    name = getattr(value, "__qualname__", None) or value.__name__
    return f"<function {static.public_name(getattr(value, '__module__', None) or '', name)}>"


def _method(out: Summarizer, value: Any, room: int) -> str:
    return out.text(value.__func__, room).replace("<function", "<bound method", 1)


def _partial(out: Summarizer, value: Any, room: int) -> str:
    pairs = [("", None, one) for one in (value.func, *value.args[:20])]
    pairs += [(f"{name}=", name, one) for name, one in value.keywords.items()]
    return f"partial({out.listing(pairs, len(pairs), room)})"


def _torch_module(out: Summarizer, value: Any, room: int) -> str:
    children = static.instance_dict(value).get("_modules") or {}
    if not children and room >= LEAST_ROOM:
        return out.foreign(repr, value, room)
    pairs = [
        f"{name}: {static.class_name(one)}" for name, one in itertools.islice(children.items(), 4)
    ]
    more = [f"... {len(children)} submodules"] if len(children) > len(pairs) else []
    return f"{static.class_name(value)}({', '.join(pairs + more)})"


def _array(
    summarize: Callable[[Any, _arrays.ArrayBudget], str], out: Summarizer, value: Any, room: int
) -> str:
    text = out.redactor.by_form(summarize(value, out.reading))
    return f"<{text}>" if out.depth > 1 else text  # Its commas are not the container's.


def _table(table: Any) -> str:
    columns = f" columns {list(table.columns[:20])}" if table.ndim > 1 else f" {table.dtype}"
    return f"{type(table).__name__}{table.shape}{columns}"


_HANDLERS: dict[str, Handler] = {
    "argparse.Namespace": _namespace,
    "array.array": _view,
    "builtins.BaseException": _exception,
    "builtins.builtin_function_or_method": _function,
    "builtins.bytearray": functools.partial(_string, bytearray),
    "builtins.bytes": functools.partial(_string, bytes),
    "builtins.dict": _dictionary,
    "builtins.dict_items": _view,
    "builtins.dict_keys": _view,
    "builtins.dict_values": _view,
    "builtins.frozenset": functools.partial(_sequence, frozenset, "{}"),
    "builtins.function": _function,
    "builtins.generator": lambda out, value, room: f"<generator {value.__qualname__}>",
    "builtins.int": _integer,
    "builtins.list": functools.partial(_sequence, list, "[]"),
    "builtins.method": _method,
    "builtins.method_descriptor": _function,
    "builtins.module": lambda out, value, room: f"<module {static.attribute(value, '__name__')}>",
    "builtins.set": functools.partial(_sequence, set, "{}"),
    "builtins.str": functools.partial(_string, str),
    "builtins.tuple": functools.partial(_sequence, tuple, "()"),
    "builtins.type": _class,
    "collections.UserDict": _wrapper,
    "collections.UserList": _wrapper,
    "collections.deque": functools.partial(_sequence, collections.deque, "[]"),
    "functools.partial": _partial,
    "jax.Tracer": functools.partial(_array, _arrays.jax_tracer),
    "jaxlib.ArrayImpl": functools.partial(_array, _arrays.jax_array),
    "numpy._ArrayFunctionDispatcher": _function,
    "numpy.ndarray": functools.partial(_array, _arrays.numpy_array),
    "numpy.number": _numpy_number,
    "numpy.ufunc": _function,
    "pandas.DataFrame": functools.partial(_by_function, _table),
    "pandas.Series": functools.partial(_by_function, _table),
    "pathlib.PurePath": _own_repr,
    "toolkit.Dataset": _own_repr,
    "toolkit.Params": _own_repr,
    "toolkit.Batch": _arrays_by_key,
    "toolkit.Seq": _arrays_by_key,
    "torch.Module": _torch_module,
    "torch.Tensor": functools.partial(_array, _arrays.torch_tensor),
    "types.SimpleNamespace": _namespace,
    static.short_name(type(os.environ)): _environment,
}


# Keeping credentials out of one report.

_TELLING_START = 6  # So many characters of a credential that was cut short are recognised.
_MOST_ENTRIES = 300
_MOST_OBJECTS = 2000
_NO_FIELDS = (*SCALARS, int, str, bytes, list, tuple, type, types.ModuleType, types.FunctionType)


class Redactor:
    """Hides values by name and by form, and remembers them to hide them wherever else they are.

    A password that was formatted into a message or passed on as `value` is known only that way.
    """

    def __init__(self, options: Options) -> None:
        self._names, self._forms = options.secret_names, options.secret_values
        self._known = set(known_secrets())
        self._searched: set[int] = set()
        for name, value in os.environ.copy().items() if self._names else ():
            if any(pattern.search(name) for pattern in self._names):
                self.hides(name, value)

    def hides(self, name: object, value: Any) -> bool:
        """Tell whether a value under this name is a credential, and if so remember it."""
        if type(name) is bytes:
            name = name.decode("latin-1")
        if type(name) is not str or value is None or type(value) is bool:
            return False
        text = _text_of(value)
        if name == "auth" and type(value) is tuple and len(value) == 2:
            name, text = "password", _text_of(value[1])
        if not (is_secret(name, text) or any(p.search(name) for p in self._names)):
            return False
        self._known.update(spellings([text, *map(_text_of, _contents(value))]))
        return type(value) is not str or value != ""  # That it is empty may be the bug.

    def search(self, named: Mapping[Any, Any], depth: int = 2) -> None:
        """Remember the credentials among a frame's variables or an object's attributes."""
        for name, value in list(itertools.islice(named.items(), _MOST_ENTRIES)):
            if static.is_a(value, (str, bytes, list, tuple, dict)):
                self.hides(name, value)
            if depth and id(value) not in self._searched and not static.is_a(value, _NO_FIELDS):
                self._searched.add(id(value))
                if len(self._searched) < _MOST_OBJECTS:
                    self.search(value if type(value) is dict else static.fields(value), depth - 1)

    def by_form(self, text: str, *, is_code: bool = False) -> str:
        for pattern in self._forms:
            text = pattern.sub(HIDDEN, text)
        return hide_secrets(text, is_code=is_code)

    def finish(self, chain: Chain) -> None:
        for error in chain:
            error["message"] = self._known_values(error["message"])
            error["notes"] = [self._known_values(note) for note in error["notes"]]
            for facts in error["context"]:
                facts.update({name: self._known_values(text) for name, text in facts.items()})
            for entry in error["stack"]:
                if entry["kind"] == "frame":
                    self._finish_frame(entry)
            for member in error["members"]:
                self.finish(member)

    def _finish_frame(self, frame: Frame) -> None:
        for variable in frame["variables"]:
            variable["name"] = self._code(variable["name"])
            variable["value"] = self._known_values(variable["value"])
        for line in frame["source"]:
            text = line["text"]
            line["text"] = self._code(text)
            if line["text"] != text:
                line["mark_start"] = len(self._code(text[: line["mark_start"]]))
                line["mark_end"] = len(self._code(text[: line["mark_end"]]))

    def _code(self, text: str) -> str:
        for secret in self._known:
            # The password "secret" must not take the variable of that name with it.
            for quote in "'\"" if secret.isalpha() else [""]:
                text = text.replace(f"{quote}{secret}{quote}", f"{quote}{HIDDEN}{quote}")
        return self.by_form(text, is_code=True)

    def _known_values(self, text: str) -> str:
        for secret in sorted(self._known, key=len, reverse=True):
            if secret[:_TELLING_START] in text:
                *cut_short, rest = hide_known(text, [secret]).split("...")
                text = "...".join([*(_hide_tail(piece, secret) for piece in cut_short), rest])
        return text


def _text_of(value: Any) -> str:
    if static.is_a(value, str):
        return str.__getitem__(value, slice(5000))
    return value[:5000].decode("latin-1") if type(value) is bytes else ""


def _contents(value: Any) -> list[Any]:
    """Return the items of `api_keys`; of a dict, those that look like no user name or host."""
    if type(value) is dict:
        return [
            one
            for one in list(itertools.islice(value.values(), 20))
            if has_letters_and_digits(_text_of(one))
        ]
    return list(value[:20]) if type(value) is list else []


def _hide_tail(piece: str, secret: str) -> str:
    """Hide the start of a credential at the end of a text that was cut short."""
    start = piece.rfind(secret[:_TELLING_START])
    is_cut = start >= 0 and secret.startswith(piece[start:].rstrip("'\""))
    return piece[:start] + HIDDEN if is_cut else piece
