"""What a setting can hold, how to look inside it, and the keys and limits of a config."""

import re
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from types import FunctionType, NoneType, SimpleNamespace
from typing import Any, NamedTuple, NoReturn

from toolkit._errors import ToolkitAttributeError, ToolkitTypeError, ToolkitValueError

# Immutable and without parts: most settings, and the fast path of every walk.
ATOMS = frozenset({int, float, str, bool, NoneType, bytes, complex, type, FunctionType})
CONTAINERS = (list, tuple, dict)
Steps = tuple[Any, ...]  # The names, indices and dict keys along a key.

# The kinds of `SpelledCall`, beside those that make one type of value.
NAMED = "named"  # A class or function, by its saved name.
TARGET = "target"  # A `class` as typed: the name, modules, inherited keys and untyped texts.
LINGVO_TYPE = "lingvo_type"  # As `NAMED`, from a dump whose code is seldom at hand.
TF_DTYPE = "tf_dtype"
OPAQUE = "opaque"  # Text that Lingvo wrote and nobody can read.
UNSAVED = "unsaved"
UNRESOLVED = "unresolved"  # A `${...}` that has no value, and why not.
NAMES = (NAMED, TARGET, LINGVO_TYPE)
# Reading one of these gives the placeholder if it has no value; only building is an error.
FROM_LINGVO = (LINGVO_TYPE, TF_DTYPE, OPAQUE)
# How an `UNSAVED` describes a credential.
SECRET, SECRET_NUMBER = "a secret", "a secret number"

# The words for a bool, in small letters. Only where a type says so do `1` and `0` count too.
BOOL_WORDS = {"true": True, "yes": True, "on": True, "false": False, "no": False, "off": False}

QUOTED = r"""'(?:[^'\\\n]|\\.)*'|"(?:[^"\\\n]|\\.)*\""""
_STEP = rf"(?:^|(?<=.)\.)([^.\[\]\s]+)|(?<=.)\[\s*({QUOTED}|[^\]]+?)\s*\]"

MAX_TYPED_BYTES = 8 * 2**20  # YAML, JSON and TOML.
MAX_SAVED_BYTES = 256 * 2**20  # Text and protobuf.
MAX_DEPTH = 128
MAX_VALUES = 1_000_000  # With YAML's aliases, references and inherited files written out.
MAX_FILES = 1000


def is_namedtuple(value: object) -> bool:
    return isinstance(value, tuple) and hasattr(value, "_fields")


def is_dataclass_instance(value: object) -> bool:
    return hasattr(type(value), "__dataclass_fields__")


def is_record(value: object) -> bool:
    return is_namedtuple(value) or is_dataclass_instance(value)


def is_name(key: object) -> bool:
    return isinstance(key, str) and key.isidentifier()


def is_instance_of(value: object, package: str, name: str) -> bool:
    """Like `isinstance`, for a class of a library that need not be imported."""
    return any(
        base.__name__ == name and base.__module__.partition(".")[0] == package
        for base in type(value).__mro__
    )


def is_array(value: object) -> bool:
    return is_instance_of(value, "numpy", "ndarray")


def is_message(value: object) -> bool:
    return is_instance_of(value, "google", "Message")


def is_tf_dtype(value: object) -> bool:
    return is_instance_of(value, "tensorflow", "DType") or (
        type(value).__name__ == "DType" and isinstance(getattr(value, "name", None), str)
    )


def fields_of(record: Any) -> dict[str, Any]:
    if is_namedtuple(record):
        return dict(zip(record._fields, record, strict=True))
    import dataclasses

    names = [field.name for field in dataclasses.fields(record)]
    return {name: getattr(record, name) for name in names if hasattr(record, name)}


def settings_in(value: Any) -> dict[Any, Any] | None:
    """Return what a mapping or any kind of config object holds by name; None for other values."""
    if isinstance(value, Mapping) or is_instance_of(value, "pydantic", "BaseModel"):
        return dict(value)
    if is_namespace(value):
        return dict(vars(value))
    if fields := getattr(type(value), "__attrs_attrs__", None):
        return {field.name: getattr(value, field.name, None) for field in fields}
    return fields_of(value) if is_dataclass_instance(value) else None


def is_namespace(value: object) -> bool:
    return isinstance(value, SimpleNamespace) or is_instance_of(value, "argparse", "Namespace")


def items_of(container: Any) -> Iterable[tuple[Any, Any]]:
    return container.items() if isinstance(container, dict) else enumerate(container)


def are_alike(a: Any, b: Any, is_alike: Callable[[Any, Any], bool]) -> bool:
    """Compare two containers item by item."""
    ours, theirs = dict(items_of(a)), dict(items_of(b))
    return ours.keys() == theirs.keys() and all(is_alike(ours[key], theirs[key]) for key in ours)


def is_flat(container: Any) -> bool:
    items = container.values() if isinstance(container, dict) else container
    return ATOMS.issuperset(map(type, items))


def is_simple(value: Any) -> bool:
    return type(value) in ATOMS or (type(value) in CONTAINERS and is_flat(value))


def leaves(value: Any, key: str = "") -> Iterator[tuple[str, Any]]:
    """Yield what is neither an atom nor a container, such as nodes and references, by key."""
    if isinstance(value, CONTAINERS):
        if not is_flat(value):
            for step, item in items_of(value):
                yield from leaves(item, f"{key}[{step!r}]")
    elif type(value) not in ATOMS:
        yield key, value


def texts_in(value: Any, steps: Steps = ()) -> Iterator[tuple[Steps, str]]:
    if type(value) is str:
        yield steps, value
    for step, item in items_of(value) if isinstance(value, CONTAINERS) else ():
        if type(item) is str or type(item) not in ATOMS:
            yield from texts_in(item, (*steps, step))


def holds(value: Any, kind: type) -> bool:
    return any(isinstance(leaf, kind) for _, leaf in leaves(value))


def with_items(container: Any, items: list[Any]) -> Any:
    kind = type(container)
    if kind is dict:
        return dict(zip(container, items, strict=True))
    if kind is list:
        return items
    if isinstance(container, tuple):
        return kind._make(items) if is_namedtuple(container) else kind(items)
    import copy

    rebuilt = copy.copy(container)
    for (step, _), item in zip(items_of(container), items, strict=True):
        rebuilt[step] = item
    return rebuilt


def map_leaves(value: Any, change: Callable[[Any], Any], *, fresh: bool = False) -> Any:
    """Apply `change` to the `leaves`. With `fresh`, unchanged lists and dicts are new too."""
    if type(value) in ATOMS:
        return value
    if not isinstance(value, CONTAINERS):
        return change(value)
    changed = fresh and type(value) in (list, dict)
    if is_flat(value):
        return type(value)(value) if changed else value
    items = []
    for _, item in items_of(value):
        items.append(map_leaves(item, change, fresh=fresh))
        changed = changed or items[-1] is not item
    return with_items(value, items) if changed else value


def snapshot(value: Any) -> Any:
    """Return `value` in lists and dicts of its own, so that a later `append` leaves it be."""
    return map_leaves(value, lambda leaf: set(leaf) if type(leaf) is set else leaf, fresh=True)


def in_order(keys: Any) -> list[Any]:
    try:
        return sorted(keys)
    except TypeError:
        return sorted(keys, key=lambda key: (type(key).__name__, repr(key)))


def replace_item(container: Any, indices: Sequence[Any], value: Any) -> Any:
    """Return a new container, so that the old one stays right in the history."""
    if not indices:
        return value
    index, *rest = indices
    if rest:
        value = replace_item(container[index], rest, value)
    rebuilt = with_items(container, [value if i == index else x for i, x in items_of(container)])
    if isinstance(rebuilt, dict):
        rebuilt[index] = value
    return rebuilt


def item_at(value: Any, steps: Sequence[Any]) -> Any:
    try:
        for step in steps:
            value = value[step] if isinstance(value, CONTAINERS) else None
    except (LookupError, TypeError):
        return None
    return value


# What a setting holds while its value is not at hand.


class Deferred:
    """Stands for a value that is worked out when it is read. Never changes."""

    __slots__ = ()

    def __deepcopy__(self, memo: object) -> "Deferred":
        return self


class _Unset(Deferred):
    def __repr__(self) -> str:
        return "???"

    def __reduce__(self) -> str:
        return "UNSET"


# An argument that has no value: a required one, or one whose default only the target knows.
UNSET = _Unset()


class SpelledCall(Deferred):
    """A value as a saved file spells it, `kind(*args)`. A `Placeholder` can also make it."""

    def __init__(self, kind: str, *args: Any) -> None:
        self.kind = kind
        self.args = args


def is_unsaved(value: object) -> bool:
    return isinstance(value, SpelledCall) and value.kind == UNSAVED


def is_withheld(value: Any) -> bool:
    return is_unsaved(value) and value.args[0] in (SECRET, SECRET_NUMBER)


class UntypedText(NamedTuple):
    """Text in a file that may stand for something else: YAML's bare `no`, or a variable's value."""

    word: str | None  # None for a variable's other values, which may be secret.
    steps: tuple[Any, ...]  # From the setting to the item that it is.
    is_among_texts: bool = False  # Its list's other items, or the value that it replaces, are text.


def bool_of(word: object) -> bool | None:
    return BOOL_WORDS.get(word.lower()) if isinstance(word, str) else None


def has_other_text(values: Iterable[Any]) -> bool:
    """Tell whether a `no` among these values is likely text too, as in `[de, no, sv]`."""
    return any(isinstance(one, str) and bool_of(one) is None and "${" not in one for one in values)


# The lists, dicts and sets that a deeply frozen tree hands out.


def immutable(key: str) -> ToolkitTypeError:
    return ToolkitTypeError(f"This Params instance is immutable: cannot change {key!r}.")


class _Frozen:
    key: str
    thawed: type

    def _refuse(self, *args: Any, **kwargs: Any) -> NoReturn:
        raise immutable(self.key)

    def __reduce_ex__(self, protocol: object) -> tuple[Any, ...]:
        return self.thawed, (self.thawed(self),)


def _frozen_type(base: type, changers: str) -> type:
    members = dict.fromkeys(changers.split(), _Frozen._refuse)
    return type(base.__name__, (_Frozen, base), {**members, "thawed": base})


_FROZEN_TYPES: dict[type, type] = {
    list: _frozen_type(
        list,
        "append clear extend insert pop remove reverse sort "
        "__setitem__ __delitem__ __iadd__ __imul__",
    ),
    dict: _frozen_type(dict, "clear pop popitem setdefault update __setitem__ __delitem__ __ior__"),
    set: _frozen_type(
        set,
        "add clear discard pop remove update difference_update intersection_update "
        "symmetric_difference_update __ior__ __iand__ __isub__ __ixor__",
    ),
}


def frozen_view(value: Any, key: str) -> Any:
    if type(value) in (list, tuple, dict):
        value = with_items(value, [frozen_view(item, key) for _, item in items_of(value)])
    if type(value) in _FROZEN_TYPES:
        value = _FROZEN_TYPES[type(value)](value)
        value.key = key
    return value


def thawed(value: Any) -> Any:
    if isinstance(value, _Frozen):
        value = value.thawed(value)
    elif type(value) is not tuple or not any(isinstance(item, _Frozen) for item in value):
        return value
    if isinstance(value, set):
        return value
    return with_items(value, [thawed(item) for _, item in items_of(value)])


# Keys, such as `model.layers[0].dim` and `weights['a b']`.


def split_key(key: str) -> list[Any]:
    if key.isidentifier():
        return [key]
    steps: list[Any] = []
    position = 0
    pattern = re.compile(_STEP)
    while match := pattern.match(key, position):
        steps.append(match[1] or _subscript(match[2]))
        position = match.end()
    if position < len(key) or not steps:
        raise ToolkitAttributeError(
            f"{key!r} is not a key. Keys look like model.dim, layers[0].dim or weights['a']."
        )
    return steps


def child_key(prefix: str, name: str) -> str:
    return f"{prefix}.{name}" if prefix else name


def join_key(steps: Sequence[Any]) -> str:
    named = (f".{s}" if is_name(s) else f"[{s!r}]" for s in steps)
    return "".join(named).removeprefix(".")


def _subscript(text: str) -> Any:
    import ast

    try:
        step = ast.literal_eval(text)
        hash(step)
    except (ValueError, SyntaxError, TypeError, MemoryError, RecursionError):
        return text
    return step


# How much a config file may hold. The manual states the same figures.


def too_deep(where: str) -> ToolkitValueError:
    return ToolkitValueError(f"{where}: nested deeper than the limit of {MAX_DEPTH} levels.")


def too_many_values(where: str) -> ToolkitValueError:
    return ToolkitValueError(
        f"{where}: expands to more than the limit of {MAX_VALUES:,} values. "
        "Keep data in files of its own, and their names in the config."
    )
