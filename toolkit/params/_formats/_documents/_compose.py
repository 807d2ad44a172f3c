"""From YAML, JSON and TOML to a tree: `from`, `import`, `class`, and Hydra's spellings."""

import os
import re
from pathlib import Path
from typing import Any

from toolkit._errors import ToolkitError, ToolkitValueError
from toolkit.params._files._code import Code
from toolkit.params._files._sources import SAVED_SUFFIXES, TYPED_SUFFIXES, Source
from toolkit.params._formats._documents._documents import (
    Table,
    parse_document,
    require_within_limits,
)
from toolkit.params._formats._documents._interpolation import Trail, interpolate
from toolkit.params._params import Params, new_node
from toolkit.params._tree._limits import MAX_DEPTH, MAX_FILES
from toolkit.params._tree._names import is_same_name
from toolkit.params._tree._node import CALLS, OF, PARTIAL, PLAIN, Node
from toolkit.params._tree._origins import chain
from toolkit.params._tree._placeholder import NAMES, TARGET, Placeholder
from toolkit.params._tree._reading import prefixed
from toolkit.params._tree._values import Tree

_CLASS, _FROM, _IMPORT, _PARTIAL = "class", "from", "import", "_partial_"
_HYDRA_NAMES = {"_target_": _CLASS, "_args_": "args"}
_FILE_SUFFIXES = (*TYPED_SUFFIXES, *SAVED_SUFFIXES, ".py")


class Composition:
    """One typed file, merged with all that it inherits from."""

    def __init__(self, source: Source) -> None:
        self.imports: list[str] = []
        self.code = Code()
        self._read: dict[Path, Table] = {}
        self._open: list[Path] = []
        self._table = self._file(source)

    def tree(self) -> Params:
        table = self._table
        if odd := [key for key in table if not _is_name(key)]:
            raise ToolkitValueError(
                f"{table.places[odd[0]]}: {odd[0]!r} cannot be a setting's name. "
                "Use letters, digits and underscores."
            )
        tree: Params = self._node(table, [])
        return tree

    def _file(self, source: Source) -> Table:
        path = source.file.resolve()
        if path in self._open:
            cycle = [*self._open[self._open.index(path) :], path]
            raise ToolkitValueError(f"`from` forms a cycle: {' -> '.join(map(str, cycle))}.")
        if len(self._read) >= MAX_FILES or len(self._open) >= MAX_DEPTH // 4:
            raise ToolkitValueError(
                f"past the limit of {MAX_FILES} inherited files, {MAX_DEPTH // 4} in a chain."
            )
        if path not in self._read:
            self._open.append(path)
            if source.suffix in SAVED_SUFFIXES:
                table = _as_table(source.read()._node)
                self.code.runs += source.runs
            else:
                document = parse_document(source.text(), str(source.file), source.suffix)
                table = self._expand(document, source.file.parent, is_root=True)
                require_within_limits(table, str(source.file))
            self._read[self._open.pop()] = table
            folder = str(path.parent)
            self.code.folders = [*(f for f in self.code.folders if f != folder), folder]
        return self._read[path]

    def _expand(self, value: Any, folder: Path, *, is_root: bool = False) -> Any:
        """Take `import` and `from` out of the tables, and merge what `from` names."""
        if not isinstance(value, Table):
            return [self._expand(x, folder) for x in value] if isinstance(value, list) else value
        # In a dict of data, such as {from: en, to: de}, these are keys like any other.
        is_config = is_root or _CLASS in value or "_target_" in value
        _refuse_hydra_features(value, is_root)
        base, own = Table(), Table()
        for key, item in value.items():
            where = value.places[key]
            if key == _FROM and (is_config or _names_files(item)):
                for name in _strings(item, key, where):
                    base = _merge(base, self._inherited(folder, name, where))
            elif key == _IMPORT and is_config:
                self.imports += [n for n in _strings(item, key, where) if n not in self.imports]
            elif key not in ("_convert_", "_recursive_"):
                own.add(_HYDRA_NAMES.get(key, key), self._expand(item, folder), where)
        return _merge(base, own)

    def _inherited(self, folder: Path, name: str, where: str) -> Table:
        if re.search(r"\.py(:\w+)?$", name, re.IGNORECASE):
            raise ToolkitValueError(
                f"{where}: `from` cannot name {name}, since loading this file runs no code. "
                "Write the config in Python, or save that one as .txt and inherit from it."
            )
        try:
            return self._file(Source(folder / os.path.expanduser(name)))
        except ToolkitError as error:
            raise prefixed(error, where) from None

    def _value(self, value: Any, trail: Trail, where: str, *, in_call: bool) -> Any:
        if isinstance(value, str):
            return interpolate(value, trail, where)
        if type(value) is list:
            return [
                self._value(item, [*trail, (i, False)], where, in_call=in_call)
                for i, item in enumerate(value)
            ]
        if isinstance(value, _Saved):
            return value.value
        if not isinstance(value, Table):
            return value
        # A target gets plain dicts. Elsewhere a mapping is a node, to be read by attribute.
        if _CLASS in value or (value and not in_call and all(map(_is_name, value))):
            return self._node(value, trail)
        return {
            key: self._value(item, [*trail, (key, False)], value.places[key], in_call=in_call)
            for key, item in value.items()
        }

    def _node(self, table: Table, trail: Trail) -> Any:
        kind = _kind_of(table)
        node = new_node(kind)
        for key in sorted(table, key=lambda key: key != _CLASS):
            if key == _PARTIAL:
                continue
            if kind != PLAIN and (key == "cls" or not _is_name(key)):
                raise ToolkitValueError(f"{table.places[key]}: {key!r} cannot name an argument.")
            name = "cls" if key == _CLASS else key
            earlier = [(_plain(value), where, False) for value, where in table.earlier.get(key, [])]
            if key == _CLASS:
                value = self._target(table)
            else:
                inner = [*trail, (key, True)]
                value = self._value(table[key], inner, table.places[key], in_call=kind != PLAIN)
            node.history[name] = chain(earlier)
            is_default = isinstance(table[key], _Saved) and table[key].is_default
            node.assign(name, value, table.places[key], default=is_default)
        return node.tree

    def _target(self, table: Table) -> Placeholder:
        name = table[_CLASS]
        if not isinstance(name, str) or not name.strip() or "${" in name:
            raise ToolkitValueError(
                f"{table.places[_CLASS]}: `class` is a registered name or an import path; "
                f"found {_plain(name)!r}."
            )
        extras = [list(self.imports), table.for_other_class]
        while extras and not extras[-1]:
            extras.pop()
        target = Placeholder(TARGET, name.strip(), *extras)
        target.code = self.code
        return target


class _Saved:
    """A value inherited from a saved file, which is final: `${...}` in it is text."""

    def __init__(self, value: Any, is_default: bool) -> None:
        self.value, self.is_default = value, is_default


def _as_table(node: Node) -> Table:
    table = Table()
    for name, value in node.values.items():
        target = value if isinstance(value, Placeholder) and value.kind in NAMES else None
        if name == "cls" and node.kind in CALLS and target is not None:
            table.add(_CLASS, target.args[0], node.where(name))
            table.add(_PARTIAL, node.kind == PARTIAL, node.where(name))
        elif isinstance(value, Tree):
            table.add(name, _as_table(value._node), node.where(name))
        else:
            table.add(name, _Saved(value, node.was_never_set(name)), node.where(name))
    return table


def _merge(base: Table, own: Table) -> Table:
    """Mappings merge key by key; lists and all else are replaced. Neither table is changed."""
    if not base:
        return own
    merged = Table()
    for key in {**base, **own}:
        source = own if key in own else base
        value, earlier = source[key], source.earlier.get(key, [])
        if key in own and key in base:
            if isinstance(value, Table) and isinstance(base[key], Table):
                value = _merge(base[key], value)
            if base.places[key] != own.places[key]:
                earlier = [*base.earlier.get(key, []), (base[key], base.places[key]), *earlier]
        merged.add(key, value, source.places[key])
        merged.earlier[key] = earlier
    classes = [table[_CLASS] for table in (base, own) if isinstance(table.get(_CLASS), str)]
    is_swap = len(classes) == 2 and not is_same_name(*classes)
    inherited = [key for key in (base if is_swap else base.for_other_class) if key not in own]
    merged.for_other_class = [*own.for_other_class, *inherited]
    return merged


def _kind_of(table: Table) -> str:
    is_partial = table.get(_PARTIAL, False)
    if not isinstance(is_partial, bool) or (is_partial and _CLASS not in table):
        raise ToolkitValueError(
            f"{table.places[_PARTIAL]}: {_PARTIAL} is true or false, and stands beside a `class`."
        )
    return PLAIN if _CLASS not in table else PARTIAL if is_partial else OF


def _refuse_hydra_features(table: Table, is_root: bool) -> None:
    if is_root and isinstance(table.get("defaults"), list):
        raise ToolkitValueError(
            f"{table.places['defaults']}: Hydra's `defaults` list is not supported. "
            "Name the files to inherit with `from`, as in `from: [base.yaml]`."
        )
    if table.get("_recursive_", True) is not True:
        raise ToolkitValueError(
            f"{table.places['_recursive_']}: children are always built. "
            f"To put one off, give it `{_PARTIAL}: true`."
        )


def _plain(value: Any) -> Any:
    if isinstance(value, dict):
        return {key: _plain(item) for key, item in value.items()}
    if isinstance(value, list):
        return [_plain(item) for item in value]
    return value.value if isinstance(value, _Saved) else value


def _is_name(key: object) -> bool:
    return isinstance(key, str) and key.isidentifier()


def _names_files(value: Any) -> bool:
    names = value if isinstance(value, list) else [value]
    return bool(names) and all(str(name).lower().endswith(_FILE_SUFFIXES) for name in names)


def _strings(value: Any, key: str, where: str) -> list[str]:
    names = [] if value is None else value if isinstance(value, list) else [value]
    if not all(isinstance(name, str) and name for name in names):
        raise ToolkitValueError(f"{where}: `{key}` takes a name or a list of names.")
    return names
