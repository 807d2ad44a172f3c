"""From a table to a tree: mappings become nodes or dicts, and `${...}` references."""

import re
from typing import Any

from toolkit._errors import ToolkitValueError
from toolkit.params._formats._documents._interpolation import (
    Trail,
    interpolate,
    is_from_environment,
)
from toolkit.params._formats._documents._table import (
    PARTIAL_KEY,
    TARGET_KEY,
    BareWord,
    Final,
    Table,
    plain,
)
from toolkit.params._tree._node import OF, PARTIAL, PLAIN, Tree, new_node
from toolkit.params._tree._placeholder import CodeFinder, Placeholder
from toolkit.params._values._deferred import TARGET, UntypedText
from toolkit.params._values._keys import join_key
from toolkit.params._values._origins import as_history

# What a saved file can hold as a name. Hydra's configs have such as `val/loss` and `batch-size`.
_is_plain_name = re.compile(r"[\w/-]+").fullmatch


def assemble(table: Table, imports: list[str], code: CodeFinder) -> Tree:
    """Return the tree. Its targets are placeholders that find their modules through `code`."""
    if odd := [key for key in table if not (isinstance(key, str) and _is_plain_name(key))]:
        raise ToolkitValueError(
            f"{table.origins[odd[0]]}: {odd[0]!r} cannot be a setting's name. "
            "Use letters, digits and underscores."
        )
    tree: Tree = _Assembler(imports, code).node(table, [])
    return tree


class _Assembler:
    def __init__(self, imports: list[str], code: CodeFinder) -> None:
        self._imports, self._code = imports, code

    def node(self, table: Table, trail: Trail) -> Any:
        kind = _kind_of(table)
        node = new_node(kind)
        untyped: dict[str, list[UntypedText]] = {}
        for key in sorted((k for k in table if k != PARTIAL_KEY), key=lambda k: k != TARGET_KEY):
            where, typed = table.origins[key], table[key]
            if kind != PLAIN and (key == "cls" or not _is_name(key)):
                raise ToolkitValueError(f"{where}: {key!r} cannot name an argument.")
            found: list[UntypedText] = []
            if key == TARGET_KEY:
                name, value = "cls", self._target(table, untyped)
            else:
                inner = [*trail, (key, True)]
                name, value = key, self._value(typed, inner, where, found, in_call=kind != PLAIN)
            earlier = table.earlier.get(key, [])
            node.history[name] = as_history([(plain(old), at, False) for old, at in earlier])
            node.assign(name, value, where, default=isinstance(typed, Final) and typed.is_default)
            if found and kind != PLAIN:  # The target's annotation will tell what is meant.
                untyped[name] = found
                node.ready.pop(name, None)  # So that reading it before then can warn.
            for text in found if kind == PLAIN else ():
                if not text.is_from_environment:
                    text.warn(join_key([*(step for step, _ in trail), name]))
        return node.tree

    def _value(
        self, value: Any, trail: Trail, where: str, untyped: list[UntypedText], *, in_call: bool
    ) -> Any:
        if isinstance(value, Final):
            return value.value
        if isinstance(value, BareWord):
            untyped.append(UntypedText(str(value), _steps_in_setting(trail), value.where))
            return str(value)
        if isinstance(value, str):
            found = interpolate(value, trail, where)
            if isinstance(found, str) and is_from_environment(value):
                steps = _steps_in_setting(trail)
                untyped.append(UntypedText(found, steps, where, is_from_environment=True))
            return found
        if type(value) is list:
            return [
                self._value(item, [*trail, (i, False)], where, untyped, in_call=in_call)
                for i, item in enumerate(value)
            ]
        if not isinstance(value, Table):
            return value
        # A target gets plain dicts. Elsewhere a mapping is a node, to be read by attribute.
        if TARGET_KEY in value or (value and not in_call and all(map(_is_name, value))):
            return self.node(value, trail)
        return {
            key: self._value(
                x, [*trail, (key, False)], value.origins[key], untyped, in_call=in_call
            )
            for key, x in value.items()
        }

    def _target(self, table: Table, untyped: dict[str, list[UntypedText]]) -> Placeholder:
        name = plain(table[TARGET_KEY])
        if not isinstance(name, str) or not name.strip() or "${" in name:
            raise ToolkitValueError(
                f"{table.origins[TARGET_KEY]}: `class` is a registered name or an import path; "
                f"found {name!r}."
            )
        extras = [list(self._imports), table.for_other_class]
        while extras and not extras[-1]:
            extras.pop()
        target = Placeholder(TARGET, name.strip(), *extras)
        target.code, target.untyped = self._code, untyped
        return target


def _steps_in_setting(trail: Trail) -> tuple[Any, ...]:
    setting = max(i for i, (_, is_setting) in enumerate(trail) if is_setting)
    return tuple(step for step, _ in trail[setting + 1 :])


def _is_name(key: object) -> bool:
    return isinstance(key, str) and key.isidentifier()


def _kind_of(table: Table) -> str:
    is_partial = table.get(PARTIAL_KEY, False)
    if not isinstance(is_partial, bool) or (is_partial and TARGET_KEY not in table):
        raise ToolkitValueError(
            f"{table.origins[PARTIAL_KEY]}: {PARTIAL_KEY} is true or false, "
            "and stands beside a `class`."
        )
    return PLAIN if TARGET_KEY not in table else PARTIAL if is_partial else OF
