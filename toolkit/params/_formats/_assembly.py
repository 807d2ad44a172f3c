"""From plain data to a tree: a typed file's table, or a program's own config object.

Mappings become nodes or dicts, and `${...}` references.
"""

import contextlib
import os
import re
import sys
from collections.abc import Iterator, Mapping
from typing import Any

from toolkit._errors import ToolkitError, ToolkitTypeError, ToolkitValueError
from toolkit.params._binding import with_meaning
from toolkit.params._formats._documents import (
    PARTIAL_KEY,
    TARGET_KEY,
    BareWord,
    Final,
    KeyTable,
    plain,
)
from toolkit.params._node import OF, PARTIAL, PLAIN, Node, Tree, new_node
from toolkit.params._origins import as_history
from toolkit.params._placeholder import CodeFinder, Placeholder
from toolkit.params._ref import Ref, ref
from toolkit.params._settings import peek, peek_all
from toolkit.params._spelling import is_same
from toolkit.params._values import (
    MAX_DEPTH,
    QUOTED,
    TARGET,
    UNRESOLVED,
    UNSAVED,
    UNSET,
    UntypedText,
    bool_of,
    has_other_text,
    holds,
    is_instance_of,
    is_name,
    is_namespace,
    item_at,
    items_of,
    join_key,
    leaves,
    map_leaves,
    settings_in,
)

# What a saved file can hold as a name. Hydra's configs have such as `val/loss` and `batch-size`.
_is_plain_name = re.compile(r"[\w/-]+").fullmatch

# The way from the root to a value: each step, and whether it is a node's setting.
Trail = list[tuple[Any, bool]]

_ORIGIN = "the program"
_LINK_START = re.compile(r"\\\$\{[^}]*\}|\$\{")
_PER_START = re.compile(r"\$\{\s*(?:now|hydra):")
_VARIABLE = re.compile(r"oc\.env:\s*([^,\s${}]+)\s*(?:,(.*))?", re.DOTALL)


def assemble(table: KeyTable, imports: list[str], code: CodeFinder) -> Tree:
    """Return the tree. Its targets are placeholders that find their modules through `code`."""
    if odd := [key for key in table if not (isinstance(key, str) and _is_plain_name(key))]:
        raise ToolkitValueError(
            f"{table.origins[odd[0]]}: {odd[0]!r} cannot be a setting's name. "
            "Use letters, digits and underscores."
        )
    assembler = _Assembler(imports, code)
    tree: Tree = assembler.node(table, [])
    if assembler.words:
        _refuse_words_in_texts(tree._node, assembler.words)
    return tree


def _refuse_words_in_texts(root: Node, words: dict[str, str]) -> None:
    """With `language: no`, the text `data/${language}` must not become `data/False`."""
    for _, node in root.walk():
        for name, value in node.values.items():
            texts = (x for _, x in leaves(value) if isinstance(x, Ref) and x.operator == "text")
            for path in (x.operands[0] for text in texts for x in text.operands if type(x) is Ref):
                steps = str(path).lstrip(".")
                start = node.lineage()[: len(path) - len(steps) or None][-1]
                if (key := start.key(steps)) in words:
                    raise ToolkitValueError(
                        f"{node.describe(name)} puts {key} into a text, and its value {words[key]} "
                        f"may be a bool or text. Write {str(bool_of(words[key])).lower()}, or put "
                        "!!str before the value."
                    )


class _Assembler:
    def __init__(self, imports: list[str], code: CodeFinder) -> None:
        self._imports, self._code = imports, code
        self.words: dict[str, str] = {}  # By key, those that became a bool for want of a type.

    def node(self, table: KeyTable, trail: Trail) -> Any:
        kind = _kind_of(table)
        node = new_node(kind)
        values: dict[str, Any] = {}
        untyped: dict[str, list[tuple[Any, ...]]] = {}
        for key in (key for key in table if key not in (TARGET_KEY, PARTIAL_KEY)):
            where, inner = table.origins[key], [*trail, (key, True)]
            if kind != PLAIN and (key == "cls" or not is_name(key)):
                raise ToolkitValueError(f"{where}: {key!r} cannot name an argument.")
            found: list[UntypedText] = []
            values[key] = self._value(table[key], inner, where, found, in_call=kind != PLAIN)
            for one in found:
                replaced = (item_at(plain(old), one.steps) for old, _ in table.earlier.get(key, []))
                one = one._replace(is_among_texts=one.is_among_texts or has_other_text(replaced))
                if kind != PLAIN:  # The target's annotation will tell what is meant.
                    untyped.setdefault(key, []).append(tuple(one))
                elif (meant := with_meaning(values[key], one, Any)) is not values[key]:
                    values[key], word = meant, one.word or ""
                    if word.lower() not in ("true", "false"):
                        self.words[join_key([*(step for step, _ in inner), *one.steps])] = word
        if kind != PLAIN:
            values = {TARGET_KEY: self._target(table, untyped), **values}
        for key, value in values.items():
            name, typed = "cls" if key == TARGET_KEY else key, table[key]
            earlier = table.earlier.get(key, [])
            node.history[name] = as_history([(plain(old), at, False) for old, at in earlier])
            is_default = isinstance(typed, Final) and typed.is_default
            node.assign(name, value, table.origins[key], default=is_default)
        return node.tree

    def _value(
        self, value: Any, trail: Trail, where: str, untyped: list[UntypedText], *, in_call: bool
    ) -> Any:
        if isinstance(value, Final):
            return value.value
        if isinstance(value, BareWord):
            untyped.append(UntypedText(value.text, _steps_in_setting(trail)))
            return value.value
        if isinstance(value, str):
            found = interpolate(value, trail, where)
            if type(found) is type(value) is str and is_from_environment(value):
                untyped.append(
                    UntypedText(None if bool_of(found) is None else found, _steps_in_setting(trail))
                )
            return found
        if type(value) is list:
            inside: list[UntypedText] = []
            items = [
                self._value(item, [*trail, (i, False)], where, inside, in_call=in_call)
                for i, item in enumerate(value)
            ]
            depth, is_of_texts = len(_steps_in_setting(trail)) + 1, has_other_text(items)
            untyped += [
                one._replace(is_among_texts=is_of_texts) if len(one.steps) == depth else one
                for one in inside
            ]
            return items
        if not isinstance(value, KeyTable):
            return value
        # A target gets plain dicts. Elsewhere a mapping is a node, to be read by attribute.
        if TARGET_KEY in value or (value and not in_call and all(map(is_name, value))):
            return self.node(value, trail)
        return {
            key: self._value(
                x, [*trail, (key, False)], value.origins[key], untyped, in_call=in_call
            )
            for key, x in value.items()
        }

    def _target(self, table: KeyTable, untyped: dict[str, list[tuple[Any, ...]]]) -> Placeholder:
        name = plain(table[TARGET_KEY])
        if not isinstance(name, str) or not name.strip() or "${" in name:
            raise ToolkitValueError(
                f"{table.origins[TARGET_KEY]}: `class` is a registered name or an import path; "
                f"found {name!r}."
            )
        extras = [list(self._imports), table.for_other_class, untyped]
        while extras and not extras[-1]:
            extras.pop()
        target = Placeholder(TARGET, name.strip(), *extras)
        target.code = self._code
        return target


def _steps_in_setting(trail: Trail) -> tuple[Any, ...]:
    setting = max(i for i, (_, is_setting) in enumerate(trail) if is_setting)
    return tuple(step for step, _ in trail[setting + 1 :])


def _kind_of(table: KeyTable) -> str:
    is_partial = table.get(PARTIAL_KEY, False)
    is_partial = bool_of(is_partial.text) if isinstance(is_partial, BareWord) else is_partial
    if not isinstance(is_partial, bool) or (is_partial and TARGET_KEY not in table):
        raise ToolkitValueError(
            f"{table.origins[PARTIAL_KEY]}: {PARTIAL_KEY} is true or false, "
            "and stands beside a `class`."
        )
    return PLAIN if TARGET_KEY not in table else PARTIAL if is_partial else OF


# Hydra's `${a.b}`, `${oc.env:NAME}` and `???`, in the strings of a typed file.


def interpolate(text: str, trail: Trail, where: str) -> Any:
    if text == "???" and trail[-1][1]:
        return UNSET
    parts = [
        _link(part.strip(), trail, where) if is_link else part
        for part, is_link in split_links(text)
        if is_link or part
    ]
    if len(parts) == 1:
        return parts[0]
    if unresolved := [part for part in parts if isinstance(part, Placeholder)]:
        return unresolved[0]
    if any(isinstance(part, Ref) for part in parts):
        return Ref("text", *parts)
    return "".join(map(str, parts))


def is_from_environment(text: str) -> bool:
    return any(is_link and _VARIABLE.match(part.strip()) for part, is_link in split_links(text))


def is_per_start(value: object) -> bool:
    """Tell whether a value has a resolver of Hydra's that gives another answer at each start."""
    return isinstance(value, str) and _PER_START.search(value) is not None


def split_links(text: str) -> Iterator[tuple[str, bool]]:
    """Yield the pieces of `text`, and whether each stood inside `${...}`."""
    position = 0
    while start := _LINK_START.search(text, position):
        is_escaped = start[0].startswith("\\")
        end = start.end() if is_escaped else _end_of_link(text, start.end())
        if end is None:
            break
        yield text[position : start.start()], False
        yield (start[0][1:], False) if is_escaped else (text[start.end() : end - 1], True)
        position = end
    yield text[position:], False


def _end_of_link(text: str, position: int) -> int | None:
    depth = 1
    for brace in re.compile(r"\$\{|\}").finditer(text, position):
        depth += -1 if brace[0] == "}" else 1
        if not depth:
            return brace.end()
    return None


def _link(inside: str, trail: Trail, where: str) -> Any:
    variable = _VARIABLE.fullmatch(inside)
    if variable is None:
        return _reference(inside, trail, where)
    name, default = variable.groups()
    if name in os.environ:
        return os.environ[name]
    if default is None:
        reason = f"the environment variable {name} is not set."
        return Placeholder(UNRESOLVED, f"${{{inside}}}", reason)
    default = default.strip()
    if default.lower() == "null":
        return None
    return interpolate(default[1:-1] if re.fullmatch(QUOTED, default) else default, trail, where)


def _reference(path: str, trail: Trail, where: str) -> Any:
    if re.search(r"[:$]", path):
        raise ToolkitValueError(
            f"{where}: ${{{path}}} is not a key, and resolvers other than oc.env need Hydra. Add "
            "`defaults: [_self_]` to have Hydra read the file; for the text itself write \\${."
        )
    key = path.lstrip(".")
    dots = len(path) - len(key)
    if 0 < dots <= len(trail):
        # Hydra's dots count lists and dicts too, and ours count only nodes.
        start = len(trail) - dots
        node = max(i for i in range(start + 1) if trail[i][1])
        inside = join_key([step for step, _ in trail[node:start]])
        path = "." * sum(is_node for _, is_node in trail[node:]) + f"{inside}.{key}".lstrip(".")
    try:
        return ref(path)
    except ToolkitError as error:
        raise ToolkitValueError(f"{where}: {error}") from None


# A program's own config object as a tree, and a tree's changes put back into that object.


def tree_of(config: object) -> Any:
    """Return a `Params` as it is, and for any other config object a tree of its present values.

    Nothing in such a tree is a call, so it imports nothing: Hydra's `_target_` stays a setting.
    """
    if isinstance(config, Tree):
        return config
    has_links = is_instance_of(config, "omegaconf", "DictConfig")
    entries = _with_links(config) if has_links else settings_in(config)
    if entries is None:
        raise ToolkitTypeError(
            "A config is a Params tree, a mapping, a dataclass, an argparse.Namespace or a "
            f"DictConfig; found {type(config).__name__}."
        )
    return _Converter(config, has_links).node(config, entries, [])


def write_back(tree: Tree, config: object) -> None:
    if tree is not config:
        _write_node(tree._node, tree_of(config)._node, config)


def _entries(value: Any) -> dict[Any, Any] | None:
    return peek_all(value._node) if isinstance(value, Tree) else settings_in(value)


def _keys_by_name(keys: list[Any]) -> dict[str, Any]:
    """Give each key a name that a saved file can hold: `model.dim` becomes `model_dim`."""
    named: dict[str, Any] = {}
    for key in keys:
        name = re.sub(r"[^\w/-]", "_", str(key)) or "_"
        while name in named or (name != key and name in keys):
            name += "_"
        named[name] = key
    return named


class _Converter:
    def __init__(self, root: object, has_links: bool) -> None:
        self._has_links = has_links
        self._above = [id(root)]

    def node(self, value: Any, entries: dict[Any, Any], trail: Trail) -> Any:
        node = new_node(PLAIN)
        has_types = not (isinstance(value, Mapping | Tree) or is_namespace(value))
        node.made_from = type(value) if has_types else None
        for name, key in _keys_by_name(list(entries)).items():
            node.assign(name, self._value(entries[key], [*trail, (name, True)]), _ORIGIN)
        return node.tree

    def _value(self, value: Any, trail: Trail) -> Any:
        if type(value) is str and self._has_links:
            try:
                return interpolate(value, trail, _ORIGIN)
            except ValueError:  # A resolver whose answer differs from one start to the next.
                return value
        value = _resolved(value)  # OmegaConf's, inside another kind of config.
        entries = _entries(value)
        if entries is None and type(value) not in (list, tuple):
            return value
        if id(value) in self._above or len(trail) >= MAX_DEPTH // 2:
            return Placeholder(UNSAVED, f"a {type(value).__name__} that is nested without end")
        self._above.append(id(value))
        if entries is None:
            value = type(value)(self._value(x, [*trail, (i, False)]) for i, x in enumerate(value))
        elif entries and all(map(is_name, entries)):
            value = self.node(value, entries, trail)
        else:
            value = {key: self._value(x, [*trail, (key, False)]) for key, x in entries.items()}
        self._above.pop()
        return value


def _write_node(node: Node, before: Node, owner: Any) -> None:
    is_mapping = isinstance(owner, Mapping)
    keys = _keys_by_name(list(owner if is_mapping else _entries(owner) or ()))
    for name in {**before.values, **node.values}:
        key = keys.get(name, name)
        new, old = node.values.get(name, UNSET), before.values.get(name, UNSET)
        if _is_unchanged(new, old):
            continue
        if _has_same_shape(new, old):
            _write_inside(new, old, owner[key] if is_mapping else getattr(owner, key))
        else:
            _put(owner, key, UNSET if new is UNSET else _plain(peek(node, name)), node.key(name))


def _is_unchanged(new: Any, old: Any) -> bool:
    # A resumed tree may hold a placeholder for an object that only the program has.
    return isinstance(new, Placeholder) or is_same(new, old)


def _has_same_shape(new: Any, old: Any) -> bool:
    """Tell whether only settings of the nodes in a value differ, which are changed in place."""
    if isinstance(new, Tree) or isinstance(old, Tree):
        return isinstance(new, Tree) and isinstance(old, Tree)
    if type(new) is not type(old) or not (holds(new, Tree) and holds(old, Tree)):
        return False
    return list(dict(items_of(new))) == list(dict(items_of(old))) and all(
        _is_unchanged(item, old[step]) or _has_same_shape(item, old[step])
        for step, item in items_of(new)
    )


def _write_inside(new: Any, old: Any, own: Any) -> None:
    if isinstance(new, Tree):
        _write_node(new._node, old._node, own)
    for step, item in () if isinstance(new, Tree) else items_of(new):
        if not _is_unchanged(item, old[step]):
            _write_inside(item, old[step], own[step])


def _plain(value: Any) -> Any:
    return map_leaves(value, lambda x: _plain(peek_all(x._node)) if isinstance(x, Tree) else x)


def _put(owner: Any, key: Any, value: Any, setting: str) -> None:
    is_mapping = isinstance(owner, Mapping)
    unlocked: Any = contextlib.nullcontext()
    if is_instance_of(owner, "omegaconf", "DictConfig"):  # Hydra's own `+key` and `~key` do so too.
        unlocked = sys.modules["omegaconf"].open_dict(owner)
    try:
        with unlocked:
            if is_mapping and value is UNSET:
                del owner[key]
            elif is_mapping:
                owner[key] = value
            elif value is UNSET:
                delattr(owner, key)
            else:
                setattr(owner, key, value)
    except Exception as error:
        reason = str(error).partition("\n")[0]
        raise ToolkitTypeError(
            f"Cannot override {setting}: the program's {type(owner).__name__} is frozen, or "
            f"refuses the value ({reason}). Make it changeable, or go on without the override."
        ) from None


# OmegaConf's containers. A program that has one has imported the library.


def _with_links(container: Any) -> Any:
    """Return plain containers, in which strings are still in the syntax of `${a.b}` links.

    Resolvers are applied, unless they fail or their answer would not be the same in a resume.
    """
    values = sys.modules["omegaconf"].OmegaConf.to_container(container)
    for key, raw in items_of(values):
        if isinstance(raw, dict | list):
            values[key] = _with_links(container[key])
        elif isinstance(raw, str) and re.search(r"\$\{[^}]*[:$]", raw) and not is_per_start(raw):
            with contextlib.suppress(Exception):
                found = _resolved(container[key])
                values[key] = found.replace("${", "\\${") if isinstance(found, str) else found
    return values


def _resolved(value: Any) -> Any:
    if not is_instance_of(value, "omegaconf", "Container"):
        return value
    to_container = sys.modules["omegaconf"].OmegaConf.to_container
    try:
        return to_container(value, resolve=True)
    except Exception:
        return to_container(value)
