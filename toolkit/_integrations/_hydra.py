"""Has hydra-core compose a config, and finds what Hydra does not tell: each value's file and line.

Nothing that the files name is imported, and Hydra's global state is left as it was found.
"""

import contextlib
import os
import sys
import tempfile
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

import hydra
import yaml  # type: ignore[import-untyped, unused-ignore]
from hydra.core.global_hydra import GlobalHydra
from hydra.core.hydra_config import HydraConfig
from hydra.core.override_parser.overrides_parser import OverridesParser
from hydra.core.singleton import Singleton
from hydra.core.utils import JobRuntime, setup_globals
from hydra.errors import HydraException, MissingConfigException
from hydra.types import RunMode
from hydra.version import VersionBase
from omegaconf import OmegaConf, flag_override
from omegaconf.errors import OmegaConfBaseException

from toolkit._errors import ToolkitError, ToolkitValueError
from toolkit._secrets import redact

Steps = tuple[str, ...]

_COMMAND_LINE = "command line"
_UNQUOTED = object()  # In place of a YAML node, for a value from the command line.
_SEARCH_PATH = "hydra.searchpath"
_FLAGS_WITH_VALUES = {"--config-path", "-cp", "--config-name", "-cn", "--config-dir", "-cd"}
_GLOBAL_STATE = (GlobalHydra, HydraConfig, JobRuntime, VersionBase)


@dataclass
class Composed:
    """A composed config without its `hydra` key. The other fields go by the steps to a value.

    Attributes:
        raw: Plain containers, with the interpolations as they were typed.
        resolved: The value of each interpolation.
        unresolved: For those that have none, why not.
        history: Each value that a key was given, and where, oldest first.
        bare: How a value was typed, if it is one word without quotes.
    """

    raw: Any
    resolved: dict[Steps, Any] = field(default_factory=dict)
    unresolved: dict[Steps, str] = field(default_factory=dict)
    history: dict[Steps, list[tuple[Any, str]]] = field(default_factory=dict)
    bare: dict[Steps, str] = field(default_factory=dict)


def compose(file: Path, overrides: Sequence[str]) -> Composed:
    try:
        with _own_state(), tempfile.TemporaryDirectory() as stand_ins:
            folder = str(file.absolute().parent)
            hydra.initialize_config_dir(folder, job_name=file.stem, version_base="1.3")
            return _compose(file, overrides, Path(stand_ins))
    except ToolkitError:
        raise
    except (HydraException, OmegaConfBaseException, yaml.YAMLError, ValueError, OSError) as error:
        # Hydra often leaves the details to the error behind its own.
        details = [
            str(one).partition("\nConfig search path:")[0]
            for one in (error, error.__cause__)
            if one
        ]
        message = redact("\n".join(filter(None, details)).strip())
        raise ToolkitValueError(f"Hydra cannot compose {file}: {message}") from None
    except RecursionError:
        raise ToolkitValueError(
            f"Hydra cannot compose {file}: its `defaults` form a cycle."
        ) from None


@contextlib.contextmanager
def _own_state() -> Iterator[None]:
    """Hydra has no other way to compose inside a program that already uses it."""
    instances: dict[Any, Any] = Singleton._instances
    before = {kind: instances.pop(kind) for kind in _GLOBAL_STATE if kind in instances}
    try:
        yield
    finally:
        for kind in _GLOBAL_STATE:
            instances.pop(kind, None)
        instances.update(before)


def _compose(file: Path, overrides: Sequence[str], stand_ins: Path) -> Composed:
    setup_globals()
    folders, overrides = _search_folders(file, overrides)
    listed = ",".join(repr(f"file://{folder}") for folder in [*folders, stand_ins])
    overrides = [*overrides, f"{_SEARCH_PATH}=[{listed}]"]
    defaults = _defaults_list(file.name, overrides, stand_ins)
    config = hydra.compose(file.name, overrides, return_hydra_config=True)
    _start_job(config)
    raw: Any = OmegaConf.to_container(config)
    del raw["hydra"]
    composed = Composed(raw)
    _resolve(config, raw, (), composed)
    for default in defaults.defaults:
        name = default.config_path.removesuffix(".yaml") + ".yaml"
        files = (folder / name for folder in [file.parent, *folders])
        package = tuple(default.package.split(".")) if default.package else ()
        if package[:1] != ("hydra",) and (found := next(filter(Path.is_file, files), None)):
            _record_file(found, package, composed)
    for override in defaults.config_overrides:
        if not override.is_delete():
            steps = tuple(override.key_or_group.split("."))
            has_quotes = not {"'", '"'}.isdisjoint(override.input_line)
            _record(
                override.value(), None if has_quotes else _UNQUOTED, steps, _COMMAND_LINE, composed
            )
    return composed


def _search_folders(file: Path, overrides: Sequence[str]) -> tuple[list[Path], list[str]]:
    """Return `hydra.searchpath` as folders, since Hydra would import a `pkg://`, and the rest."""
    given = [o for o in overrides if o.lstrip("+").partition("=")[0].strip() == _SEARCH_PATH]
    primary = OmegaConf.load(file)
    if given:
        typed = OverridesParser.create().parse_override(given[0]).value()
        OmegaConf.update(primary, _SEARCH_PATH, typed, merge=False)
    entries = OmegaConf.select(primary, _SEARCH_PATH) or []
    if isinstance(entries, str):
        raise ToolkitValueError(f"{file}: {_SEARCH_PATH} is a list; found {entries!r}.")
    folders = []
    for entry in map(str, entries):
        if entry.startswith("pkg://"):
            parts = entry.removeprefix("pkg://").replace("/", ".").split(".")
            roots = [*sys.path, str(file.absolute().parent.parent), ""]
            candidates = [Path(root, *parts) for root in roots]
        else:
            candidates = [Path(entry.removeprefix("file://"))]
        folders += [folder.absolute() for folder in candidates if folder.is_dir()][:1]
    return folders, [item for item in overrides if item not in given]


def _defaults_list(name: str, overrides: list[str], stand_ins: Path) -> Any:
    """Return the files to merge, in their order.

    Hydra's own launcher, sweeper and logging do not run here. So an option of theirs whose plug-in
    is not installed, such as `colorlog`, gets an empty file.
    """
    while True:
        try:
            loader = GlobalHydra.instance().config_loader()
            return loader.compute_defaults_list(name, overrides, RunMode.RUN)
        except MissingConfigException as error:
            missing = os.path.normpath(error.missing_cfg_file or "")
            empty = stand_ins / f"{missing}.yaml"
            if not missing.startswith("hydra/") or missing.count("/") < 2 or empty.exists():
                raise
            empty.parent.mkdir(parents=True, exist_ok=True)
            empty.touch()


def _start_job(config: Any) -> None:
    """Set what Hydra sets before it calls a program, for `${hydra:...}`. Makes no folder."""
    HydraConfig.instance().set_config(config)
    try:
        output = os.path.abspath(config.hydra.run.dir)
    except OmegaConfBaseException:  # Whatever needs the folder then fails for the same reason.
        output = "${hydra.run.dir}"
    with flag_override(config.hydra.runtime, ["readonly", "struct"], False):
        config.hydra.runtime.output_dir = output
    HydraConfig.instance().set_config(config)  # It keeps a copy.


def _resolve(container: Any, raw: Any, steps: Steps, composed: Composed) -> None:
    for key, item in raw.items() if isinstance(raw, dict) else enumerate(raw):
        inner = (*steps, str(key))
        if isinstance(item, dict | list):
            _resolve(container[key], item, inner, composed)
        elif isinstance(item, str) and "${" in item:
            try:
                value = container[key]
                if OmegaConf.is_config(value):
                    value = OmegaConf.to_container(value, resolve=True)
                composed.resolved[inner] = value
            except OmegaConfBaseException as error:
                composed.unresolved[inner] = str(error).partition("\n")[0].rstrip(".") + "."


def _record_file(file: Path, package: Steps, composed: Composed) -> None:
    values = OmegaConf.to_container(OmegaConf.load(file))
    if isinstance(values, dict):
        values.pop("defaults", None)
    node = yaml.compose(file.read_text(encoding="utf-8-sig"), yaml.SafeLoader)
    if values or package not in composed.history:
        _record(values, node, package, f"{file}:1", composed)


def _record(value: Any, node: Any, steps: Steps, where: str, composed: Composed) -> None:
    """Add a value, and all that is inside it, to the history. `node` is its YAML, if it has any."""
    history = composed.history
    for end in range(1, len(steps)):
        history.setdefault(steps[:end], [({}, where)])
    if value == "???" and steps in history:  # It does not replace a value.
        return
    old, _ = history.get(steps, [(None, where)])[-1]
    if isinstance(old, dict | list) and not isinstance(value, dict):  # Only mappings are merged.
        for inside in [key for key in history if key[: len(steps)] == steps != key]:
            del history[inside]
    history.setdefault(steps, []).append((value, where))
    composed.bare.pop(steps, None)
    if isinstance(node, yaml.ScalarNode) and not node.style and isinstance(value, bool):
        composed.bare[steps] = node.value
    elif node is _UNQUOTED and isinstance(value, str):
        composed.bare[steps] = value
    if isinstance(value, dict | list):
        parts = _parts(node)
        for key, item in value.items() if isinstance(value, dict) else enumerate(value):
            line, inner = parts.get(str(key), (None, node if node is _UNQUOTED else None))
            own = where if line is None else f"{where.rpartition(':')[0]}:{line}"
            _record(item, inner, (*steps, str(key)), own, composed)


def _parts(node: Any) -> dict[str, tuple[int, Any]]:
    if isinstance(node, yaml.MappingNode):
        yaml.SafeLoader("").flatten_mapping(node)
        return {str(key.value): (key.start_mark.line + 1, item) for key, item in node.value}
    items = node.value if isinstance(node, yaml.SequenceNode) else ()
    return {str(index): (item.start_mark.line + 1, item) for index, item in enumerate(items)}


# The job of a program that has `@hydra.main`: its command, and the files that Hydra wrote.


def job_command() -> list[str] | None:
    """Return None unless this process is in a multirun, whose own command would start all jobs."""
    if not HydraConfig.initialized() or HydraConfig.get().mode != RunMode.MULTIRUN:
        return None
    arguments = sys.argv[1:]
    flags = [
        word
        for before, word in zip(["", *arguments], arguments, strict=False)
        if before in _FLAGS_WITH_VALUES or word.partition("=")[0] in _FLAGS_WITH_VALUES
    ]
    python = sys.orig_argv[1 : len(sys.orig_argv) - len(arguments)]
    return [sys.executable, *python, *flags, *HydraConfig.get().overrides.task, "hydra.mode=RUN"]


def saved_configs() -> list[Path]:
    if not HydraConfig.initialized():
        return []
    job = HydraConfig.get()
    output = Path(job.runtime.get("output_dir") or ".")
    files = list((output / job.output_subdir).glob("*.yaml")) if job.output_subdir else []
    if job.mode == RunMode.MULTIRUN:
        files += Path(job.runtime.cwd, job.sweep.dir).glob("multirun.yaml")
    return files
