"""The lists, dicts and sets that a deeply frozen tree hands out."""

from typing import Any, NoReturn

from toolkit._errors import ToolkitTypeError
from toolkit.params._values._containers import items_of, with_items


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
    """Undo `frozen_view`, for a value that is read from one tree and set in another."""
    if isinstance(value, _Frozen):
        value = value.thawed(value)
    elif type(value) is not tuple or not any(isinstance(item, _Frozen) for item in value):
        return value
    if isinstance(value, set):
        return value
    return with_items(value, [thawed(item) for _, item in items_of(value)])
