"""One line of text for any value, in bounded time and space."""

from __future__ import annotations

import collections
import functools
import itertools
import os
import re
import types

from toolkit._errors import ToolkitTypeError
from toolkit._secrets import HIDDEN
from toolkit.diagnostics import _arrays
from toolkit.diagnostics import _static as static
from toolkit.diagnostics._guard import Guard, Unavailable
from toolkit.diagnostics._redaction import Redactor

TYPE_CHECKING = False
if TYPE_CHECKING:
    from collections.abc import Callable, Iterable
    from typing import Any

    Handler = Callable[["Summarizer", Any, int], str]

WIDTH = 400
_LEAST_ROOM = 30  # With less than this, a container shows only its size.
_BULKY = 100_000  # A repr over this many items could hold the GIL for long.
_SIZED = (list, tuple, dict, set, collections.deque)
_SCALARS = (bool, float, complex, range, type(None), type(Ellipsis))

_registered: dict[int | str, tuple[object, Callable[[Any], str]]] = {}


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


class Summarizer:
    """Summarises the values of one report."""

    def __init__(self, guard: Guard, redactor: Redactor) -> None:
        self.guard, self.redactor = guard, redactor
        self.read_devices = True
        self._handlers: dict[int, Handler] = {}
        self._done: dict[tuple[int, int], tuple[object, str]] = {}
        self._open: set[int] = set()

    def named(self, name: object, value: object, room: int = WIDTH) -> str:
        return HIDDEN if self.redactor.hides(name, value) else self.text(value, room)

    def text(self, value: object, room: int = WIDTH) -> str:
        """Describe a value in about `room` characters."""
        if static.is_exactly(value, _SCALARS):
            return repr(value)
        if id(value) in self._open:
            return "..."
        key = id(value), room
        if key not in self._done:
            self._open.add(id(value))
            try:
                text = self._handler(type(value))(self, value, room)
            except Exception:
                text = f"<{_class_name(value)}>"
            self._open.discard(id(value))
            self._done[key] = value, text
        return self._done[key][1]

    def has_own_summary(self, value: object) -> bool:
        """Tell whether a value says more than a list of its attributes would."""
        return self._handler(type(value)) not in (_attributes, _torch_module)

    def foreign(self, function: Callable[[Any], object], value: object, room: int) -> str:
        """Ask the program's own code; if it fails, show what the object stores."""
        self.redactor.search(static.fields(value))
        try:
            text = self.guard.call(function, value)
        except Unavailable as reason:
            return f"{_attributes(self, value, room)} (repr {reason})"
        text = self.redactor.by_form(text[: room + 1000])
        text = re.sub(r" at 0x[0-9a-f]+(?=[>;,])", "", re.sub(r"\s*\n\s*", " ", text))
        return _cut(static.without_private(text), max(room, 80))

    def listing(self, pairs: Iterable[tuple[str, object, object]], count: int, room: int) -> str:
        """Join (label, name, value) items until the room is used up."""
        parts: list[str] = []
        left = room
        # Each level gets less room than the last, which bounds the depth.
        share = room * 2 // 3 if count > 1 else room - _LEAST_ROOM
        for label, name, value in pairs if room >= _LEAST_ROOM else ():
            parts.append(label + self.named(name, value, share))
            left -= len(parts[-1]) + 2
            if left <= 0 or (count > 50 and len(parts) == 10 and room <= WIDTH):
                break
        return ", ".join([*parts, "..."] if len(parts) < count else parts)

    def _handler(self, cls: type) -> Handler:
        if id(cls) not in self._handlers:
            self._handlers[id(cls)] = _find_handler(cls)
        return self._handlers[id(cls)]


def _find_handler(cls: type) -> Handler:
    bases = static.type_field(cls, "__mro__")
    for base in bases if _registered else ():
        name = static.type_field(base, "__qualname__")
        for key in (id(base), f"{static.module_of(base)}.{name}", static.short_name(base), name):
            if key in _registered:
                return functools.partial(_by_function, _registered[key][1])
    if any(static.short_name(base) == "enum.Enum" for base in bases):
        return _by_repr
    for base in bases:
        if handler := _HANDLERS.get(static.short_name(base)):
            is_record = issubclass(cls, tuple) and static.defined_by(cls, "_fields")
            return _named_tuple if is_record else handler
    method = static.class_attribute(cls, "__repr__")
    if method is vars(object)["__repr__"]:
        return _attributes
    # A generated repr would print every tensor inside in full.
    generated = static.instance_dict(method).get("__wrapped__")
    is_generated = (
        type(generated) is types.FunctionType and generated.__code__.co_filename[0] == "<"
    )
    is_dataclass = static.defined_by(cls, "__dataclass_fields__")
    return _dataclass if is_dataclass and is_generated else _by_repr


def _class_name(value: object) -> str:
    return str(static.type_field(type(value), "__name__"))


def _cut(text: str, room: int) -> str:
    return text if len(text) <= room else text[:room] + "..."


def _by_function(function: Callable[[Any], str], out: Summarizer, value: Any, room: int) -> str:
    return out.foreign(function, value, room)


def _by_repr(out: Summarizer, value: Any, room: int) -> str:
    stored = list(itertools.islice(static.fields(value).values(), 200))
    is_bulky = any(static.is_exactly(one, _SIZED) and len(one) > _BULKY for one in stored)
    # A repr prints the tensors that its object holds, and so reads them.
    may_read_device = not out.read_devices and any(
        static.is_exactly(one, _SIZED) or static.derives_from(one, "torch.Tensor", "jax.Array")
        for one in stored
    )
    if is_bulky or may_read_device:
        return _attributes(out, value, room)
    return out.foreign(repr, value, room)


def _keywords(out: Summarizer, named: Iterable[tuple[Any, Any]], count: int, room: int) -> str:
    pairs = list(itertools.islice(named, 100))
    return out.listing(((f"{k}=", k, v) for k, v in pairs if type(k) is str), count, room)


def _attributes(out: Summarizer, value: Any, room: int) -> str:
    stored = itertools.islice(static.fields(value).items(), 100)
    public = [(name, one) for name, one in stored if type(name) is str and name[:1] != "_"]
    inside = _keywords(out, public, len(public), room // 3)
    return f"<{_class_name(value)} {inside}>" if inside.strip(".") else f"<{_class_name(value)}>"


def _record(out: Summarizer, value: Any, named: Iterable[tuple[str, Any]], room: int) -> str:
    pairs = [(name, one) for name, one in named if one is not static.MISSING]
    return f"{_class_name(value)}({_keywords(out, pairs, len(pairs), room)})"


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


def _string(base: Any, out: Summarizer, value: Any, room: int) -> str:
    room, length = max(room, 60), base.__len__(value)
    # Credentials are looked for beyond the cut, which might leave too little to recognise.
    text = out.redactor.by_form(repr(base.__getitem__(value, slice(room + 1000))))
    return text if len(text) <= room else f"{text[:room]}... (length {length:,})"


def _sized(value: object, base: type, text: str, count: int) -> str:
    if type(value) is not base or base not in (list, tuple, dict, set):
        text = f"{_class_name(value)}({text})"
    return f"{text} ({count:,} items)" if text.rstrip("])}").endswith("...") else text


def _sequence(base: Any, brackets: str, out: Summarizer, value: Any, room: int) -> str:
    count = base.__len__(value)
    items = list(itertools.islice(base.__iter__(value), room // 3 + 1))
    # In ("password", x) and ["--password", x], one item names the next.
    is_pair = count == 2 and base is tuple
    names = [one if type(one) is str and (is_pair or one[:2] == "--") else None for one in items]
    pairs = (("", name, one) for name, one in zip([None, *names], items, strict=False))
    inside = out.listing(pairs, count, room) + ("," if count == 1 and base is tuple else "")
    if base is set and not count:
        return f"{_class_name(value)}()"
    return _sized(value, base, f"{brackets[0]}{inside}{brackets[1]}", count)


def _entries(out: Summarizer, items: Iterable[tuple[Any, Any]], count: int, room: int) -> str:
    first = list(itertools.islice(items, room // 6 + 1))
    pairs = ((f"{out.text(key, room // 4)}: ", key, one) for key, one in first)
    return f"{{{out.listing(pairs, count, room)}}}"


def _dict(out: Summarizer, value: Any, room: int) -> str:
    base: Any = collections.OrderedDict if static.is_a(value, collections.OrderedDict) else dict
    count = dict.__len__(value)
    return _sized(value, dict, _entries(out, base.items(value), count, room), count)


def _environment(out: Summarizer, value: Any, room: int) -> str:
    return f"environ({out.text(dict(value), room)})"


def _wrapper(out: Summarizer, value: Any, room: int) -> str:
    return f"{_class_name(value)}({out.text(static.attribute(value, 'data'), room)})"


def _arrays_by_key(out: Summarizer, value: Any, room: int) -> str:
    return f"{_class_name(value)}({_entries(out, value.items(), len(value), room * 2)})"


def _exception(out: Summarizer, value: Any, room: int) -> str:
    arguments = vars(BaseException)["args"].__get__(value)
    inside = out.listing((("", None, one) for one in arguments), len(arguments), room // 2)
    return f"{exception_name(type(value))}({inside})"


def exception_name(cls: type) -> str:
    """Name an exception class as Python does; one of our private ones goes by a public base."""
    for base in static.type_field(cls, "__mro__"):
        module, name = static.module_of(base), static.type_field(base, "__qualname__")
        is_private = static.without_private(module) != module
        if not is_private and (base is cls or module != "toolkit"):
            break
    return str(name) if module in ("__main__", "__mp_main__") else static.public_name(module, name)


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
    if not children and room >= _LEAST_ROOM:
        return out.foreign(repr, value, room)
    pairs = [f"{name}: {_class_name(one)}" for name, one in itertools.islice(children.items(), 4)]
    more = [f"... {len(children)} submodules"] if len(children) > len(pairs) else []
    return f"{_class_name(value)}({', '.join(pairs + more)})"


def _array(summarize: Callable[[Any, Guard, bool], str]) -> Handler:
    return lambda out, value, room: out.redactor.by_form(
        summarize(value, out.guard, out.read_devices)
    )


def _view(out: Summarizer, value: Any, room: int) -> str:
    return _sequence(type(value), "[]", out, value, room)


_HANDLERS: dict[str, Handler] = {
    "argparse.Namespace": _namespace,
    "array.array": _view,
    "builtins.BaseException": _exception,
    "builtins.builtin_function_or_method": _function,
    "builtins.bytearray": functools.partial(_string, bytearray),
    "builtins.bytes": functools.partial(_string, bytes),
    "builtins.dict": _dict,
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
    "jax.Tracer": _array(_arrays.jax_tracer),
    "jaxlib.ArrayImpl": _array(_arrays.jax_array),
    "numpy._ArrayFunctionDispatcher": _function,
    "numpy.ndarray": _array(_arrays.numpy_array),
    "numpy.ufunc": _function,
    "toolkit.Batch": _arrays_by_key,
    "toolkit.Seq": _arrays_by_key,
    "torch.Module": _torch_module,
    "torch.Tensor": _array(_arrays.torch_tensor),
    "types.SimpleNamespace": _namespace,
    static.short_name(type(os.environ)): _environment,
}
