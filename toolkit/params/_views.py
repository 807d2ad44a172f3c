"""A tree as it is listed, compared and exported. None of that imports a target unasked."""

import datetime
import enum
import math
import os
from collections.abc import Iterator, Sequence
from typing import Any, NamedTuple

from toolkit._errors import ToolkitError
from toolkit._secrets import HIDDEN, is_secret_setting, redact
from toolkit.params._binding import bind_if_possible, settle_words
from toolkit.params._calls import find_faults
from toolkit.params._code import import_config, read_config
from toolkit.params._formats._assembly import is_per_start, tree_of
from toolkit.params._formats._config_files import ConfigFile
from toolkit.params._formats._documents import HYDRA_OPTIONS, PARTIAL_KEY, TARGET_KEY
from toolkit.params._formats._lossless import read_literal
from toolkit.params._formats._saving import secrets_to_hide
from toolkit.params._modules import isolated
from toolkit.params._node import CALLS, PARTIAL, PLAIN, Node, Tree, is_draft, untyped_in
from toolkit.params._origins import assignment_of, collecting_faults, one_error, raise_faults
from toolkit.params._override import override
from toolkit.params._placeholder import Placeholder
from toolkit.params._ref import Ref
from toolkit.params._schema import POSITIONAL
from toolkit.params._settings import peek, peek_all
from toolkit.params._spelling import (
    brief,
    can_be_saved,
    cut_short,
    is_equal,
    is_same,
    literal,
    may_be_secret,
    told_apart,
)
from toolkit.params._types import TRUTH, is_count_or_share
from toolkit.params._values import (
    CONTAINERS,
    NAMES,
    TARGET,
    UNSET,
    are_alike,
    child_key,
    fields_of,
    holds,
    in_order,
    is_instance_of,
    is_name,
    is_record,
    is_unsaved,
    is_withheld,
    items_of,
    leaves,
    map_leaves,
)
from toolkit.registry._api import registered_name


class Setting(NamedTuple):
    """One value. A list or dict that holds nodes gives one for each of its items."""

    key: str
    text: str  # Short, on one line, with secrets hidden; `1` and `'1'` differ.
    whole: str  # The same, but not cut short.
    is_default: bool
    where: str  # The latest origin.
    value: Any  # With references followed, and placeholders left as they are.
    node: Node
    name: str


def list_settings(tree: Tree) -> list[Setting]:
    """Return every setting, in the tree's order. A node's target comes first, as `cls`."""
    tree._node.take_in_appended()
    return list(_node_settings(tree._node, "", secrets_to_hide(tree)))


def changed_settings(saved: Tree, tree: Tree) -> dict[str, str]:
    """Say, by its key, what each setting that `tree` has otherwise is and what it was."""
    before, now = ({one.key: one for one in list_settings(side)} for side in (saved, tree))
    changes = {
        key: f"{key} is {now[key].text if key in now else 'gone'}, and was {old.text}"
        for key, old in before.items()
        if key not in now or not _is_as_saved(old.value, now[key].value)
    }
    new = (one for key, one in now.items() if key not in before and not one.is_default)
    return changes | {one.key: f"{one.key} is {one.text}, and is new" for one in new}


def _is_as_saved(saved: Any, value: Any) -> bool:
    """What was not saved cannot be compared, and neither can a reference that leads to it."""
    if is_unsaved(saved) or (holds(saved, Ref) and not holds(value, Ref)):
        return True
    if type(saved) in CONTAINERS and type(value) is type(saved):
        return are_alike(saved, value, _is_as_saved)
    return is_same(saved, value) or literal(saved) == literal(value)


def _node_settings(node: Node, prefix: str, known: list[str]) -> Iterator[Setting]:
    for name, raw in node.values.items():
        yield from _settings(node, name, child_key(prefix, name), raw, peek(node, name), known)


def _settings(
    node: Node, name: str, key: str, raw: Any, value: Any, known: list[str]
) -> Iterator[Setting]:
    if isinstance(raw, Tree) and raw._node.values:
        yield from _node_settings(raw._node, key, known)
    elif holds(raw, Tree) and not isinstance(raw, Tree):
        for step, item in items_of(raw):
            yield from _settings(node, name, f"{key}[{step!r}]", item, value[step], known)
    else:
        parts = [brief(raw, key, None, known=known)]
        if holds(raw, Ref):
            value = raw if holds(value, Tree) else value
            parts = parts if value is raw else [brief(value, key, None, known=known), *parts]
        if name == "cls" and node.kind == PARTIAL:
            parts = [f"partial({parts[0]})"]
        texts = " = ".join(map(cut_short, parts)), " = ".join(parts)
        yield Setting(key, *texts, _is_default(node, name), node.where(name), value, node, name)


def _is_default(node: Node, name: str) -> bool:
    if name == "cls" and node.kind != PLAIN:
        return node.was_never_set(name)
    default, _, is_default = node.assignments(name)[0]
    if node.schema is not None and name in node.schema.arguments and not node.was_never_set(name):
        default, is_default = node.schema.arguments[name].default, True
    return is_default and is_same(default, node.values[name])


# What `toolkit check` and `toolkit show` find out about a config.


class SettingRow(NamedTuple):
    key: str
    value: str
    is_default: bool | None  # None if only the target, which is not imported, can tell.
    origins: list[str]  # Oldest first; all but the last with the value that they set.
    help: str


def check_file(path: str | os.PathLike[str], overrides: Sequence[str]) -> int:
    """Raise one error for all faults of a config and its overrides; else count its settings."""
    tree, rest, tolerated = _load_past_faults(ConfigFile(path), overrides)
    with collecting_faults() as refused:
        override(tree._node, rest)
    faults = find_faults(tree, {}, rehearses=True)
    # What is still in the finished tree has been found again, with its whole key.
    again = {assignment_of(fault) for fault in faults} - {None}
    raise_faults([old for old in tolerated + refused if assignment_of(old) not in again] + faults)
    import_config(path)
    return len(list_settings(tree))


def _load_past_faults(
    source: ConfigFile, overrides: Sequence[str]
) -> tuple[Tree, list[str], list[Exception]]:
    """Load as usual first, since a config may catch such errors itself."""
    try:
        return *read_config(source, overrides), []
    except ToolkitError:
        if source.suffix != ".py":
            raise
    with collecting_faults() as faults:
        try:
            return *read_config(source, overrides), faults
        except ToolkitError as error:
            faults.append(error)
        except Exception:  # The config's own code, on a value that should have been refused.
            if not faults:
                raise
    raise one_error(faults)


def describe_settings(tree: Tree, *, with_help: bool, importing: bool) -> list[SettingRow]:
    for _, node in tree._node.walk() if importing else ():
        bind_if_possible(node, must=True)
    settings = list_settings(tree)
    known = secrets_to_hide(tree)
    has_defaults = any(s.is_default or s.node.schema for s in settings)
    rows = []
    for one in settings:
        is_default, text = _is_marked_default(one, has_defaults), _help(one) if with_help else ""
        rows.append(SettingRow(one.key, one.text, is_default, _origins(one, known), text))
    return rows


def _is_marked_default(setting: Setting, tree_has_defaults: bool) -> bool | None:
    node, name = setting.node, setting.name
    if setting.is_default or (tree_has_defaults and not is_draft(node)):
        return setting.is_default
    # What a file inherits, or what an override replaces, is the nearest thing to a default.
    (first, _, _), *later = node.assignments(name)
    return False if later and not is_same(first, later[-1].value) else None


def _origins(setting: Setting, known: list[str]) -> list[str]:
    origins = [
        f"{where} ({brief(value, setting.key, 40, known=known)})"
        for value, where, _ in setting.node.assignments(setting.name)[:-1]
        if value is not UNSET
    ]
    return [one.removeprefix(os.getcwd() + os.sep) for one in (*origins, setting.where)]


def _help(setting: Setting) -> str:
    node, name = setting.node, setting.name
    return node.help.get(name) or (node.schema.help.get(name, "") if node.schema else "")


# Comparing two configs by key and typed value.


class Difference(NamedTuple):
    """A key, and its value on each side; None where a side does not have it."""

    key: str
    a: str | None
    b: str | None


class ConfigDiff(NamedTuple):
    differences: list[Difference]
    uncompared: list[str]  # Keys at which both sides have a value that cannot be written down.


def _as_data(value: Any) -> Any:
    # A placeholder stays, because it knows in which folders its name can be looked up.
    is_named = isinstance(value, Placeholder) and value.kind in NAMES
    return value if is_named else read_literal(literal(value))


def _typed_names(setting: Setting) -> list[Placeholder]:
    """Return other spellings of a target that are known for sure: as typed, and as registered."""
    typed = setting.node.last_assigned(setting.name)
    if isinstance(typed, Placeholder):
        return [typed]
    registered = registered_name(setting.value)
    names = [registered, registered.partition("/")[2]] if registered else []
    return [Placeholder(TARGET, name) for name in names]


class _Side:
    """One config, reduced to data: a `.py` file's classes are gone once it is unloaded."""

    def __init__(self, path: str | os.PathLike[str]) -> None:
        source = ConfigFile(path)
        with isolated():
            module = import_config(source.file) if source.suffix == ".py" else None
            tree, _ = read_config(source)
            # Once its target is imported, a file's `_args_` has the name of the target's `*args`.
            settings = [
                s._replace(key=s.key.replace(POSITIONAL, "args")) for s in list_settings(tree)
            ]
            self.values = {setting.key: _as_data(setting.value) for setting in settings}
            self.typed_names = {s.key: _typed_names(s) for s in settings if s.name == "cls"}
        self.module = module.__name__ if module else None
        self.settings = {setting.key: setting for setting in settings}

    def respell_for_a_program(self) -> None:
        self.settings = {s.key: s for s in _as_a_program_has_them(list(self.settings.values()))}
        self.values = {key: _as_data(setting.value) for key, setting in self.settings.items()}

    def has_only_what_was_typed(self, key: str) -> bool:
        """Tell whether the node that would hold `key` is a typed one, without its defaults."""
        target = self.settings.get(key.rpartition(".")[0] + ".cls" if "." in key else "cls")
        return target is not None and is_draft(target.node)


def diff(path_a: str | os.PathLike[str], path_b: str | os.PathLike[str]) -> ConfigDiff:
    a, b = _Side(path_a), _Side(path_b)
    if len({_has_plain_targets(list(side.settings.values())) for side in (a, b)}) == 2:
        a.respell_for_a_program()
        b.respell_for_a_program()
    differences, uncompared = [], []
    for key in {**a.settings, **b.settings}:
        if key in a.settings and key in b.settings:
            values = a.values[key], b.values[key]
            if is_per_start(values[0]) != is_per_start(values[1]) or _may_be_withheld(*values):
                uncompared.append(key)
            elif not _agree(a, b, key):
                one, other = a.settings[key], b.settings[key]
                texts = [one.text, other.text]
                texts = told_apart([one.whole, other.whole]) if one.text == other.text else texts
                differences.append(Difference(key, *texts))
            elif not a.settings[key].is_default and not can_be_saved(a.values[key]):
                uncompared.append(key)
            continue
        has, lacks = (a, b) if key in a.settings else (b, a)
        setting = has.settings[key]
        if setting.value is UNSET or (setting.is_default and lacks.has_only_what_was_typed(key)):
            continue
        differences.append(Difference(key, *(setting.text if s is has else None for s in (a, b))))
    return ConfigDiff(differences, uncompared)


def _may_be_withheld(a: Any, b: Any) -> bool:
    """Tell whether two values are alike but for a credential that a run did not save."""
    return any(
        any(is_withheld(leaf) for _, leaf in leaves(saved)) and _is_as_saved(saved, other)
        for saved, other in ((a, b), (b, a))
        if other is not None and not is_same(other, "")
    )


def _agree(a: _Side, b: _Side, key: str) -> bool:
    nodes = a.settings[key].node, b.settings[key].node
    are_calls = all(node.kind in CALLS for node in nodes)
    if a.settings[key].name == "cls" and are_calls and nodes[0].kind != nodes[1].kind:
        return False
    first, second = a.values[key], b.values[key]
    # A reference to a default has no value in a typed file, which knows no defaults.
    if isinstance(a.settings[key].value, Ref) or isinstance(b.settings[key].value, Ref):
        return is_same(*(node.values[a.settings[key].name] for node in nodes))
    if is_same(first, second) or is_same(_moved(first, a.module, b.module), second):
        return True
    for ours, theirs in ((a, second), (b, first)):
        if any(_is_typed_as(name, theirs) for name in ours.typed_names.get(key, ())):
            return True
    # A typed file's values get their types from the target, which is not imported.
    schemas = [node.schema for node in nodes if node.schema is not None]
    if any(is_count_or_share(schema.annotation(a.settings[key].name)) for schema in schemas):
        return False
    if is_draft(nodes[0]) != is_draft(nodes[1]):
        return _is_written_as(*((first, second) if is_draft(nodes[0]) else (second, first)))
    return False


def _is_typed_as(name: Placeholder, other: Any) -> bool:
    if not (isinstance(other, Placeholder) and name.kind == other.kind == TARGET):
        return False
    return name.args[0] == other.args[0] and (not name.modules or name.modules == other.modules)


def _moved(value: Any, old: str | None, new: str | None) -> Any:
    """Rename what one config file defines itself, since a copy of it has another module name."""

    def move(leaf: Any) -> Any:
        if not isinstance(leaf, Placeholder):
            return leaf
        first, *rest = _moved(leaf.args, old, new)
        if isinstance(first, str) and first.startswith(f"{old}:"):
            first = f"{new}:{first.partition(':')[2]}"
        moved = Placeholder(leaf.kind, first, *rest)
        moved.code = leaf.code
        return moved

    return map_leaves(value, move)


def _is_written_as(typed: Any, value: Any) -> bool:
    if isinstance(typed, list | dict) and isinstance(value, list | tuple | dict):
        return are_alike(typed, value, _is_written_as)
    if isinstance(typed, str) and not isinstance(value, str):
        if isinstance(value, Placeholder) and value.kind in NAMES:
            return value == Placeholder(value.kind, typed)
        if isinstance(value, Placeholder) and value.kind == "enum":
            return typed.rpartition(".")[2].lower() == str(value.args[1]).lower()
        if isinstance(value, bool):
            return TRUTH.get(typed.lower()) is value
        return isinstance(value, os.PathLike) and os.path.normpath(typed) == os.fspath(value)
    return isinstance(typed, bool) == isinstance(value, bool) and is_equal(typed, value)


# Comparing a config file with the run of a program that was given Hydra's version of it.


def _has_plain_targets(settings: Sequence[Setting]) -> bool:
    return any(one.name == TARGET_KEY and one.node.kind == PLAIN for one in settings)


def _as_a_program_has_them(settings: Sequence[Setting]) -> Iterator[Setting]:
    for one in settings:
        if one.name == "cls" and isinstance(one.value, Placeholder):
            target: dict[str, object] = {TARGET_KEY: str(one.value)}
            target |= {PARTIAL_KEY: True} if one.node.kind == PARTIAL else {}
            yield from _below(one.key.removesuffix("cls").removesuffix("."), target)
        elif isinstance(one.value, dict) and one.value and all(map(is_name, one.value)):
            yield from _below(one.key, one.value)
        elif one.name not in HYDRA_OPTIONS:
            yield one


def _below(prefix: str, values: dict[str, object]) -> Iterator[Setting]:
    for one in list_settings(tree_of(values)):
        yield one._replace(key=child_key(prefix, one.key))


# A tree as values that JSON can hold, for experiment trackers.


def to_dict(node: Node, *, flat: bool, with_secrets: bool) -> dict[str, Any]:
    for _, inner in node.walk():
        settle_words(inner, untyped_in(inner), importing=False)
    settings = dict(_flattened(node.tree, "", ())) if flat else peek_all(node)
    values = {key: _value(value, (node,)) for key, value in settings.items()}
    if with_secrets:
        return values
    # A reference may lead to a credential outside this node.
    known = [one for top in {node, node.lineage()[-1]} for one in secrets_to_hide(top.tree)]
    return dict(_without_secrets(values, node.key(), known))


def _flattened(value: Any, key: str, above: tuple[Node, ...]) -> Iterator[tuple[str, Any]]:
    """A list or dict is one value, unless it holds nodes."""
    if isinstance(value, Tree) and value._node not in above:
        if not (settings := peek_all(value._node)) and key:
            yield key, {}
        for name, item in settings.items():
            yield from _flattened(item, child_key(key, name), (*above, value._node))
    elif isinstance(value, CONTAINERS) and holds(value, Tree):
        for step, item in items_of(value):
            name = brief(step) if isinstance(value, dict) and type(step) is not str else step
            yield from _flattened(item, f"{key}[{name!r}]", above)
    else:
        yield key, repr(value) if isinstance(value, Tree) else value


def _value(value: Any, above: tuple[Node, ...]) -> Any:
    if is_withheld(value):
        return HIDDEN
    if isinstance(value, Placeholder):
        value = value.without_importing()
    if isinstance(value, Tree):
        inner = value._node
        return repr(value) if inner in above else _value(peek_all(inner), (*above, inner))
    if isinstance(value, enum.Enum):
        return value.name
    if is_instance_of(value, "numpy", "ndarray") or is_instance_of(value, "numpy", "generic"):
        value = value.tolist()
    if isinstance(value, float) and not math.isfinite(value):
        return repr(value)
    if value is None or isinstance(value, str | int | float):
        return value
    if is_record(value):
        value = fields_of(value)
    if isinstance(value, dict):
        return {k if isinstance(k, str) else brief(k): _value(v, above) for k, v in value.items()}
    if isinstance(value, list | tuple | set | frozenset):
        items = [_value(item, above) for item in value]
        return in_order(items) if isinstance(value, set | frozenset) else items
    if is_instance_of(value, "numpy", "dtype") or isinstance(value, os.PathLike):
        return str(value)
    if isinstance(value, datetime.date | datetime.time):
        return value.isoformat()
    if isinstance(value, Placeholder) and value.kind == "enum":
        return value.args[1]
    return brief(value, limit=None)


def _without_secrets(value: Any, key: str, known: list[str]) -> Any:
    if isinstance(value, dict):
        return {
            redact(name, known=known): _without_secrets(item, f"{key}[{name!r}]", known)
            for name, item in value.items()
        }
    if isinstance(value, list):
        return [_without_secrets(item, key, known) for item in value]
    if may_be_secret(value) and (is_secret_setting(key, value) or str(value) in known):
        return HIDDEN
    return redact(value, known=known) if isinstance(value, str) else value
