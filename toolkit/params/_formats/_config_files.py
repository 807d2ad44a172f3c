"""Finding and reading config files: a saved one, or a typed one with all that it inherits."""

import fnmatch
import importlib
import os
import re
from collections.abc import Sequence
from pathlib import Path
from typing import Any

from toolkit._errors import (
    ToolkitError,
    ToolkitFileNotFoundError,
    ToolkitImportError,
    ToolkitValueError,
)
from toolkit._run_record import RECORD_NAME
from toolkit._suggest import did_you_mean
from toolkit.params._formats._assembly import is_from_environment, split_links
from toolkit.params._formats._documents import (
    HYDRA_OPTIONS,
    PARTIAL_KEY,
    TARGET_KEY,
    BareWord,
    Final,
    KeyTable,
    merge,
    parse_document,
    plain,
    require_within_limits,
)
from toolkit.params._node import CALLS, PARTIAL, Node, Tree, key_spellings
from toolkit.params._origins import prefixed
from toolkit.params._placeholder import Placeholder
from toolkit.params._values import (
    MAX_DEPTH,
    MAX_FILES,
    MAX_SAVED_BYTES,
    MAX_TYPED_BYTES,
    NAMES,
    UNRESOLVED,
    Steps,
    bool_of,
    item_at,
    items_of,
    with_items,
)

YAML_SUFFIXES = (".yaml", ".yml")
TYPED_SUFFIXES = (*YAML_SUFFIXES, ".json", ".toml")
SAVED_SUFFIXES = (".txt", ".pb")
_RUN_FILES = ("params.pb", "params.txt")
_CLASS, _FROM, _IMPORT = "class", "from", "import"
_FILE_SUFFIXES = (*TYPED_SUFFIXES, *SAVED_SUFFIXES, ".py")


# Wildcards, subscripts and `cls` are ours alone.
_is_our_override = re.compile(r"[^=]*(?:[*\[]|(?<![^.])cls\s*=)").match


def split_config(path: str | os.PathLike[str]) -> tuple[Path, str | None]:
    name = os.fspath(path)
    head, _, tail = name.rpartition(":")
    if head.lower().endswith(".py") and not os.path.exists(name):
        return Path(head).expanduser(), tail
    return Path(name).expanduser(), None


class ConfigFile:
    """A config file that exists."""

    def __init__(self, path: str | os.PathLike[str]) -> None:
        file, function = split_config(path)
        self.function = "config" if function is None else function
        self.file = _existing_file(file)
        self.suffix = self.file.suffix.lower()
        if self.suffix not in (".py", *TYPED_SUFFIXES, *SAVED_SUFFIXES):
            raise ToolkitValueError(
                f"{self.file} is of no known kind. "
                "A config is a .py, .yaml, .json, .toml, .txt or .pb file, or a run's folder."
            )
        folder = self.file.absolute().parent
        is_of_run = self.file.name in _RUN_FILES and (folder / RECORD_NAME).is_file()
        self.runs = [folder] if is_of_run else []

    def text(self) -> str:
        data = self.data()
        try:
            # Other CRs are left to the readers: in Lingvo's text they can be part of a string.
            return data.decode("utf-8-sig").replace("\r", "\r" if b"\n" in data else "\n")
        except UnicodeDecodeError as error:
            line = error.object.count(b"\n", 0, error.start) + 1
            raise ToolkitValueError(
                f"{self.file}:{line}: the file is not UTF-8. Save it again with that encoding."
            ) from None

    def data(self) -> bytes:
        limit = MAX_TYPED_BYTES if self.suffix in TYPED_SUFFIXES else MAX_SAVED_BYTES
        size = self.file.stat().st_size
        if size == 0 and self.suffix in SAVED_SUFFIXES:  # No save ends so, unless it was cut short.
            raise ToolkitValueError(f"{self.file} is empty.")
        if size > limit:
            raise ToolkitValueError(f"{self.file} is larger than the limit of {limit >> 20} MiB.")
        try:
            return self.file.read_bytes()
        except OSError as error:
            raise ToolkitValueError(f"Cannot read {self.file}: {error.strerror}.") from None


def _existing_file(path: Path) -> Path:
    if path.is_dir():
        file = next((path / name for name in _RUN_FILES if (path / name).is_file()), None)
        if file is None:
            raise ToolkitFileNotFoundError(
                f"{path} is not a run's folder: it has no {' or '.join(_RUN_FILES)}."
            )
        return file
    if not path.is_file():
        siblings = os.listdir(path.parent) if path.parent.is_dir() else []
        raise ToolkitFileNotFoundError(
            f"There is no config file {str(path)!r}.{did_you_mean(path.name, siblings)}"
        )
    return path


# A saved `.txt` or `.pb`, ours or Lingvo's.


def read_saved(source: ConfigFile) -> Tree:
    if source.suffix == ".pb":
        from toolkit.params._formats._messages import from_bytes

        tree: Tree = from_bytes(source.data(), str(source.file))
        return tree
    from toolkit.params._formats._lingvo_reader import read_dump
    from toolkit.params._formats._lingvo_values import normalize
    from toolkit.params._formats._lossless import is_lossless, read_lossless

    text = normalize(source.text())
    return (read_lossless if is_lossless(text) else read_dump)(text, str(source.file))


# A typed file, with what it inherits by `from` and `import`.


class TypedConfig:
    """One YAML, JSON or TOML file, merged with all that it inherits from.

    Attributes:
        is_hydras: Whether Hydra has to compose it. If so, `table` is the file alone.
        imports: The modules that its files list.
        folders: Where those modules are looked for.
        runs: The runs whose saved configs it inherits from.
    """

    def __init__(self, source: ConfigFile, overrides: Sequence[str] = ()) -> None:
        self.imports: list[str] = []
        self.folders: list[str] = []
        self.runs: list[Path] = []
        self._read: dict[Path, KeyTable] = {}
        self._open: list[Path] = []
        self.table = _parse(source)
        self.is_hydras = source.suffix in YAML_SUFFIXES and (
            _has_defaults(self.table) or any(_adds_group(source, item) for item in overrides)
        )
        if not self.is_hydras:
            self.table = self._file(source, self.table)
            return
        # A Hydra project keeps its code beside its folder of configs.
        folder = source.file.resolve().parent
        self.folders = [str(folder.parent), str(folder)]
        if _CLASS in self.table and _IMPORT in self.table:
            self.imports = _strings(self.table[_IMPORT], _IMPORT, self.table.origins[_IMPORT])

    def _file(self, source: ConfigFile, document: KeyTable | None = None) -> KeyTable:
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
                table = _as_table(read_saved(source)._node)
                self.runs += source.runs
            else:
                document = _parse(source) if document is None else document
                table = self._expand(document, source.file.parent, is_root=True)
                require_within_limits(table, str(source.file))
            self._read[self._open.pop()] = table
            folder = str(path.parent)
            self.folders = [*(f for f in self.folders if f != folder), folder]
        return self._read[path]

    def _expand(self, value: Any, folder: Path, *, is_root: bool = False) -> Any:
        """Take `import` and `from` out of the tables, and merge what `from` names."""
        if not isinstance(value, KeyTable):
            return [self._expand(x, folder) for x in value] if isinstance(value, list) else value
        # In a dict of data, such as {from: en, to: de}, these are keys like any other.
        is_config = is_root or _CLASS in value or TARGET_KEY in value
        _refuse_hydra_features(value, is_root)
        base, own = KeyTable(), KeyTable()
        for key, item in value.items():
            where = value.origins[key]
            if key == _FROM and (is_config or _names_files(item)):
                for name in _strings(item, key, where):
                    base = merge(base, self._inherited(folder, name, where))
            elif key == _IMPORT and is_config:
                self.imports += [n for n in _strings(item, key, where) if n not in self.imports]
            elif key not in HYDRA_OPTIONS:
                own.add(TARGET_KEY if key == _CLASS else key, self._expand(item, folder), where)
        return merge(base, own)

    def _inherited(self, folder: Path, name: str, where: str) -> KeyTable:
        if re.search(r"\.py(:\w+)?$", name, re.IGNORECASE):
            raise ToolkitValueError(
                f"{where}: `from` cannot name {name}, since loading this file runs no code. "
                "Write the config in Python, or save that one as .txt and inherit from it."
            )
        try:
            return self._file(ConfigFile(folder / os.path.expanduser(name)))
        except ToolkitError as error:
            raise prefixed(error, where) from None


def _parse(source: ConfigFile) -> KeyTable:
    return parse_document(source.text(), str(source.file), source.suffix)


def _has_defaults(table: KeyTable) -> bool:
    return isinstance(table.get("defaults"), list)


def _adds_group(source: ConfigFile, override: object) -> bool:
    """Tell whether an override is Hydra's `+db=mysql`, for a folder `db` beside the file."""
    group = re.match(r"\+([\w/-]+)[@=]", str(override))
    return group is not None and any((source.file.parent / group[1]).glob("*.yaml"))


def _as_table(node: Node) -> KeyTable:
    table = KeyTable()
    for name, value in node.values.items():
        target = value if isinstance(value, Placeholder) and value.kind in NAMES else None
        if name == "cls" and node.kind in CALLS and target is not None:
            table.add(TARGET_KEY, target.args[0], node.where(name))
            table.add(PARTIAL_KEY, node.kind == PARTIAL, node.where(name))
        elif isinstance(value, Tree):
            table.add(name, _as_table(value._node), node.where(name))
        else:
            table.add(name, Final(value, node.was_never_set(name)), node.where(name))
    return table


def _refuse_hydra_features(table: KeyTable, is_root: bool) -> None:
    if is_root and _has_defaults(table):
        raise ToolkitValueError(
            f"{table.origins['defaults']}: Hydra's `defaults` list works only in a YAML file "
            "that is loaded itself. Name the files to inherit, as in `from: [base.yaml]`."
        )
    if table.get("_recursive_", True) is not True:
        raise ToolkitValueError(
            f"{table.origins['_recursive_']}: children are always built. "
            f"To put one off, give it `{PARTIAL_KEY}: true`."
        )


def _names_files(value: Any) -> bool:
    names = value if isinstance(value, list) else [value]
    return bool(names) and all(str(name).lower().endswith(_FILE_SUFFIXES) for name in names)


def _strings(value: Any, key: str, where: str) -> list[str]:
    value = plain(value)
    names = [] if value is None else value if isinstance(value, list) else [value]
    if not all(isinstance(name, str) and name for name in names):
        raise ToolkitValueError(f"{where}: `{key}` takes a name or a list of names.")
    return [str(name) for name in names]


# A YAML file with a `defaults` list: what Hydra composes from it, as a table.


def compose(source: ConfigFile, overrides: Sequence[str]) -> tuple[KeyTable, list[str]]:
    if source.file.suffix != ".yaml":
        raise ToolkitValueError(
            f"{source.file} is for Hydra to compose, which reads only names that end in .yaml. "
            "Rename it."
        )
    ours = _our_overrides(overrides)
    try:
        hydra = importlib.import_module("toolkit._integrations._hydra")
        composed = hydra.compose(source.file, [item for item in overrides if item not in ours])
    except ModuleNotFoundError as error:
        if error.name not in ("hydra", "omegaconf"):
            raise
        raise ToolkitImportError(
            f"{source.file} has a `defaults` list, which needs Hydra. Run: pip install hydra-core"
        ) from None
    table: KeyTable = _Tabulator(composed, str(source.file)).value(composed.raw, ())
    require_within_limits(table, str(source.file))
    return table, ours


def _our_overrides(overrides: Sequence[str]) -> list[str]:
    """Ours are applied last, so an exception to a pattern before it has to be ours too."""
    ours: list[str] = []
    for item in overrides:
        key = str(item).partition("=")[0]
        patterns = (str(earlier).partition("=")[0].replace("**.", "*") for earlier in ours)
        is_exception = key[:1].isidentifier() and any(fnmatch.fnmatchcase(key, p) for p in patterns)
        if not isinstance(item, str) or _is_our_override(item) or is_exception:
            ours.append(item)
    return ours


class _Tabulator:
    def __init__(self, composed: Any, file: str) -> None:
        self._composed, self._file = composed, file
        # To Hydra these are keys like any other. Only a file that starts with one means ours.
        self._spellings = {"class": TARGET_KEY} if "class" in composed.raw else {}

    def value(self, raw: Any, steps: Steps, *, is_resolved: bool = False) -> Any:
        if isinstance(raw, dict):
            return self._table(raw, steps, is_resolved)
        if isinstance(raw, list):
            return [
                self.value(x, (*steps, str(i)), is_resolved=is_resolved) for i, x in enumerate(raw)
            ]
        if word := self._word(raw, steps):
            return word
        if not isinstance(raw, str) or raw == "???":
            return raw
        if is_resolved or "${" not in raw:
            return Final(raw)
        if self._can_stay_a_reference(raw, steps):
            return raw
        if steps in self._composed.unresolved:
            return Final(Placeholder(UNRESOLVED, raw, self._composed.unresolved[steps]))
        return self.value(self._composed.resolved[steps], steps, is_resolved=True)

    def _word(self, raw: Any, steps: Steps) -> BareWord | None:
        """Return a word for a bool: one without quotes, a variable's, or a copy of either."""
        if not (isinstance(raw, bool) or bool_of(raw) is not None):
            return None
        source, value = self._source(steps)
        if isinstance(value, str) and is_from_environment(value) and isinstance(raw, str):
            return BareWord(raw, raw)
        text = self._composed.bare.get(source, "")
        # Hydra's own `true` and `false` are no text to anybody.
        is_word = bool_of(text) is not None and (
            isinstance(raw, str) or text.lower() not in ("true", "false")
        )
        return BareWord(text, raw) if is_word else None

    def _source(self, steps: Steps) -> tuple[Steps, Any]:
        """Follow the links that copy a value. Return where it was typed, and what stands there."""
        value, at = self._composed.raw, 0
        for _ in range(4 * MAX_DEPTH):  # Hydra has refused a cycle, but this must end anyway.
            link = re.fullmatch(r"\$\{(\.*)([\w.]+)\}", value) if isinstance(value, str) else None
            if link:
                start = steps[: at - len(link[1])] if link[1] else ()
                steps = (*start, *link[2].split("."), *steps[at:])
                value, at = self._composed.raw, 0
            elif at < len(steps) and isinstance(value, dict | list):
                value, at = _child(value, steps[at]), at + 1
            else:
                break
        return steps, value

    def _table(self, raw: dict[Any, Any], steps: Steps, is_resolved: bool) -> KeyTable:
        table = KeyTable()
        is_call = any(self._spellings.get(key, key) == TARGET_KEY for key in raw)
        for key, item in raw.items():
            if is_call and key in HYDRA_OPTIONS:
                continue
            if key == "import" and "class" in raw and not steps:
                continue
            inner, name = (*steps, str(key)), self._spellings.get(key, key) if is_call else key
            if is_call and (name == TARGET_KEY or raw.get("_recursive_") is False):
                value = self._unbuilt(item, inner)
                value = value if name == PARTIAL_KEY or item == "???" else Final(value)
            else:
                value = self.value(item, inner, is_resolved=is_resolved)
            *earlier, (_, where) = self._history(inner)
            table.add(name, value, where)
            table.earlier[name] = earlier
        return table

    def _unbuilt(self, raw: Any, steps: Steps) -> Any:
        """Return plain data, in which a `_target_` is left for the receiver to build."""
        if isinstance(raw, dict | list):
            return with_items(raw, [self._unbuilt(x, (*steps, str(i))) for i, x in items_of(raw)])
        if steps in self._composed.unresolved:
            return Placeholder(UNRESOLVED, raw, self._composed.unresolved[steps])
        value = self._composed.resolved.get(steps, raw)
        # No type can be known here, and of all the words only these two are never meant as text.
        is_bool = self._word(value, steps) and str(value).lower() in ("true", "false")
        return bool_of(str(value)) if is_bool else value

    def _history(self, steps: Steps) -> list[tuple[Any, str]]:
        """What an interpolation has copied from elsewhere has that interpolation's line."""
        history: dict[Steps, list[tuple[Any, str]]] = self._composed.history
        above = (history[steps[:end]] for end in range(len(steps), 0, -1) if steps[:end] in history)
        return history.get(steps) or next(above, [(None, self._file)])[-1:]

    def _can_stay_a_reference(self, text: str, steps: Steps) -> bool:
        """Tell whether our reference gives Hydra's value, also after the targets are imported.

        If so it is kept, and follows a later override. It does not if it leads to a mapping, which
        Hydra builds once for each place, or to an argument that its annotation would convert.
        """
        pieces = [(part.strip(), is_link) for part, is_link in split_links(text) if part]
        links = [part for part, is_link in pieces if is_link]
        if "\\" in text or not links or not all(re.fullmatch(r"\.*\w[\w.]*", x) for x in links):
            return False
        is_number = len(pieces) == 1 and isinstance(self._composed.resolved.get(steps), int | float)
        if _has_mapping(self._composed.resolved.get(steps)):
            return False
        for link in links:
            dots = len(link) - len(link.lstrip("."))
            holders = self._holders([*(steps[:-dots] if dots else ()), *link[dots:].split(".")])
            if holders is None or dots > len(steps):
                return False
            if not is_number and any(TARGET_KEY in one or "class" in one for one in holders):
                return False
        return True

    def _holders(self, steps: list[str]) -> list[dict[Any, Any]] | None:
        """Return the mappings on the way to a value; None if the way is not through mappings."""
        holders, value = [], self._composed.raw
        for step in steps:
            if not isinstance(value, dict) or step not in value or step.startswith("_"):
                return None
            holders.append(value)
            value = value[step]
        return None if _has_mapping(value) else holders


def _child(container: dict[Any, Any] | list[Any], step: str) -> Any:
    if isinstance(container, list):
        return item_at(container, [int(step)]) if step.isdecimal() else None
    return item_at(container, [next((k for k in key_spellings(step) if k in container), step)])


def _has_mapping(value: Any) -> bool:
    return isinstance(value, dict) or (isinstance(value, list) and any(map(_has_mapping, value)))
