"""How each type of value is summarised."""

from __future__ import annotations

import collections
import functools
import itertools
import os
import sys
import types

from toolkit._errors import ToolkitTypeError
from toolkit.diagnostics._values import _arrays, _containers
from toolkit.diagnostics._values import _static as static
from toolkit.diagnostics._values._summary import LEAST_ROOM, SCALARS, Summarizer

TYPE_CHECKING = False
if TYPE_CHECKING:
    from collections.abc import Callable, Iterable
    from typing import Any

    from toolkit.diagnostics._values._summary import Handler

_BULKY = 100_000  # A repr over this many items could hold the GIL for long.
_SIZED = (list, tuple, dict, set, collections.deque)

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


def handler_for(cls: type) -> Handler:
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


def _own_repr(out: Summarizer, value: Any, room: int) -> str:
    return out.foreign(repr, value, room)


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
    summarize: Callable[[Any, _arrays.Reading], str], out: Summarizer, value: Any, room: int
) -> str:
    text = out.redactor.by_form(summarize(value, out.reading))
    return f"<{text}>" if out.depth > 1 else text  # Its commas are not the container's.


def _table(table: Any) -> str:
    columns = f" columns {list(table.columns[:20])}" if table.ndim > 1 else f" {table.dtype}"
    return f"{type(table).__name__}{table.shape}{columns}"


_HANDLERS: dict[str, Handler] = {
    "argparse.Namespace": _namespace,
    "array.array": _containers.view,
    "builtins.BaseException": _exception,
    "builtins.builtin_function_or_method": _function,
    "builtins.bytearray": functools.partial(_string, bytearray),
    "builtins.bytes": functools.partial(_string, bytes),
    "builtins.dict": _containers.dictionary,
    "builtins.dict_items": _containers.view,
    "builtins.dict_keys": _containers.view,
    "builtins.dict_values": _containers.view,
    "builtins.frozenset": functools.partial(_containers.sequence, frozenset, "{}"),
    "builtins.function": _function,
    "builtins.generator": lambda out, value, room: f"<generator {value.__qualname__}>",
    "builtins.int": _integer,
    "builtins.list": functools.partial(_containers.sequence, list, "[]"),
    "builtins.method": _method,
    "builtins.method_descriptor": _function,
    "builtins.module": lambda out, value, room: f"<module {static.attribute(value, '__name__')}>",
    "builtins.set": functools.partial(_containers.sequence, set, "{}"),
    "builtins.str": functools.partial(_string, str),
    "builtins.tuple": functools.partial(_containers.sequence, tuple, "()"),
    "builtins.type": _class,
    "collections.UserDict": _containers.wrapper,
    "collections.UserList": _containers.wrapper,
    "collections.deque": functools.partial(_containers.sequence, collections.deque, "[]"),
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
    "toolkit.Batch": _containers.arrays_by_key,
    "toolkit.Seq": _containers.arrays_by_key,
    "torch.Module": _torch_module,
    "torch.Tensor": functools.partial(_array, _arrays.torch_tensor),
    "types.SimpleNamespace": _namespace,
    static.short_name(type(os.environ)): _containers.environment,
}
