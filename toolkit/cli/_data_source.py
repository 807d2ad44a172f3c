"""From the arguments of `toolkit data` to what it finds. Of a config, only the data is built."""

import functools
import itertools
import os
import re
from collections.abc import Callable, Collection, Iterator, Mapping, Sequence
from pathlib import Path
from typing import Any, TypeVar

from toolkit import params
from toolkit._confinement import call_confined
from toolkit._errors import ToolkitTypeError, ToolkitValueError
from toolkit._split_names import role_by_name
from toolkit.cli._output import bad_input_exits, say
from toolkit.datasets import DataError, Dataset, Loader
from toolkit.datasets._api import (
    Contents,
    Findings,
    Info,
    KeyStats,
    LoaderInfo,
    Problem,
    Role,
    Section,
    Selection,
    Viewer,
    as_dataset,
    dataset_options,
    describe_dataset,
    describe_loader,
    find_problems,
    is_run_folder,
    measure_features,
    progress,
)
from toolkit.registry import DATASETS

Result = TypeVar("Result")


class DataArguments:
    """Data files, or a config and maybe a key; then `KEY=VALUE` overrides.

    Args:
        may_choose: Of several datasets in a config, take the first and say so.
    """

    def __init__(self, path: str, more: Sequence[str], *, may_choose: bool = True) -> None:
        overrides = [word for word in more if _is_override(word)]
        words = [word for word in more if word not in overrides]
        self._loader: Any = None
        self._dataset: Any
        if (options := dataset_options([path, *words])) is None:
            self._look_up(path, words, overrides, may_choose)
        elif overrides:
            target = f"datasets/{options.pop('class')}"
            self._dataset = params.of(target, **options).Override(*overrides)
        else:
            self._dataset = DATASETS[options.pop("class")](**options)

    def _look_up(self, path: str, words: list[str], overrides: list[str], may_choose: bool) -> None:
        if len(words) > 1:
            raise ToolkitValueError(f"Expected at most one key after the config, found {words}.")
        tree = params.load(path, *overrides)
        found = dict(_find(tree, ""))
        key = words[0] if words else _choose(path, list(found), may_choose)
        value = tree.Get(key) if key else tree
        if not _kind(value) and not _calls_a_function(value):
            raise ToolkitTypeError(f"{key!r} in {path} is no dataset or loader. {_hint(found)}")
        self._dataset = _dataset_of(value) if _kind(value) is Loader else value
        owners = (
            one
            for at, one in found.items()
            if _kind(one) is Loader
            and (key == f"{at}.dataset".lstrip(".") or _dataset_of(one) is value)
        )
        self._loader = value if _kind(value) is Loader else next(owners, None)

    def build(self, *, with_loader: bool = False) -> tuple[Dataset, Loader | None]:
        """With `with_loader`, also build the config's loader of this dataset, if it has one."""
        built = _build(self._loader if with_loader and self._loader is not None else self._dataset)
        return (built.dataset, built) if isinstance(built, Loader) else (as_dataset(built), None)

    def role(self, key: str, dataset: Dataset) -> Role:
        """Tell what the dataset at this key is for."""

        def option(name: str) -> Any:
            if isinstance(self._loader, params.Params):
                return self._loader.Get(name) if name in self._loader else None
            return getattr(self._loader, name, None)

        path = tuple(re.findall(r"\w+", key))
        names = [*path[-1:], option("name"), getattr(dataset, "part", None), *path[-2::-1]]
        name = role_by_name(str(name) for name in (*names, vars(dataset).get("name")) if name)
        return Role(name, bool(option("fixed_epoch")), self._loader is not None, path)

    def select(self, epoch: int | None, everything: bool, limit: int | None) -> Selection:
        if everything and epoch:
            raise ToolkitValueError("Give --all or --epoch, not both.")
        dataset, _ = self.build()
        if everything:
            selection = Selection.stored(dataset, limit)
        elif epoch:
            selection = Selection.one_epoch(dataset, epoch, limit)
        else:
            selection = Selection.one_pass(dataset, limit)
            count, stored = selection.count, dataset._stored_rows_if_any()
            if not limit and count is not None and stored is not None and count < len(stored):
                note = f"A pass has {count:,} of the {len(stored):,} stored sequences"
                say(f"{note}; --all reads all.", stderr=True)
        if selection.count is None and not limit:
            say("The number of sequences is unknown. If they never end, give --limit.", stderr=True)
        return selection


def confined(function: Callable[..., Result], file: str, *arguments: object) -> Result:
    """Call it on `file`. To load a run is to run its code, which may write over what it made."""
    if not is_run_folder(file):
        return function(file, *arguments)
    result: Result = call_confined(Path(file), _as_a_command, function, file, *arguments)
    return result


def _as_a_command(function: Callable[..., Result], *arguments: object) -> Result:
    with bad_input_exits():
        return function(*arguments)


def describe(file: str, more: list[str], examples: int) -> tuple[Info, LoaderInfo | None]:
    arguments = DataArguments(file, more)
    with progress("Measuring", None) as tick:
        dataset, loader = arguments.build(with_loader=True)
        found = describe_dataset(dataset, examples, tick)
        batching = None if loader is None else describe_loader(loader)
    return found, batching


def show(file: str, more: list[str], tags: list[str], count: int, for_page: bool) -> Section:
    dataset, _ = DataArguments(file, more).build()
    viewer = Viewer(dataset, for_page)
    return viewer.tagged(dataset, tags) if tags else viewer.first(dataset, count)


def measure(
    file: str, more: list[str], epoch: int | None, everything: bool, limit: int | None
) -> tuple[int, Mapping[str, KeyStats]]:
    selection = DataArguments(file, more).select(epoch, everything, limit)
    with progress("Measuring", selection.count) as tick:
        measured = measure_features(selection, tick)
    return measured


def check(
    file: str, more: list[str], epoch: int | None, limit: int | None
) -> tuple[dict[str, Findings], dict[str, Contents]]:
    """Check, by name, each dataset among which `more` does not choose."""
    overrides = [word for word in more if _is_override(word)]
    paths = [file, *(word for word in more if word not in overrides)]
    chosen = {name: [*own, *overrides] for name, own in _splits(paths).items()}
    if not chosen and paths == [file] and not dataset_options(paths):
        keys = [key for key, _ in _find(params.load(file, *more), "")]
        chosen = {key: [file, key, *more] if key else [file, *more] for key in keys}
    # `DataArguments` says why a config has none; but a run may make its own.
    if not chosen and (more or not is_run_folder(file)):
        chosen = {"": [file, *more]}
    findings, contents, built = {}, {}, {}
    for name, (path, *words) in chosen.items():
        try:
            arguments = DataArguments(path, words)
            built[name] = arguments, arguments.select(epoch, epoch is None, limit)
        except DataError as error:
            if isinstance(error, FileNotFoundError):
                raise
            findings[name] = Findings(complete=False, problems=[Problem.of(error)])
    specs = [set(selection.dataset.spec) for _, selection in built.values()]
    shared = set.intersection(*specs) if any(own != specs[0] for own in specs) else set()
    for name, (arguments, selection) in built.items():
        if len(chosen) > 1:
            contents[name] = Contents(arguments.role(name, selection.dataset), shared)
        with progress("Checking", selection.count) as tick:
            note = contents[name].note if name in contents else None
            findings[name] = find_problems(selection, tick, note)
    return {name: findings[name] for name in chosen}, contents


def _splits(paths: list[str]) -> dict[str, list[str]]:
    """Take files such as `train.csv dev.csv` apart, or a folder with such files or folders."""
    if len(paths) == 1 and os.path.isdir(paths[0]) and not is_run_folder(paths[0]):
        inside = [path for path in sorted(Path(paths[0]).iterdir()) if role_by_name([path.name])]
        paths = [str(path) for path in inside if path.is_dir()] or list(map(str, inside))
    folders = zip(*(Path(path).parent.parts for path in paths), strict=False)
    shared = len([*itertools.takewhile(lambda names: len(set(names)) == 1, folders)])
    groups: dict[str, list[str]] = {}
    for path in paths:
        words = re.findall("[A-Za-z]+", " ".join(Path(path).parts[shared:]))
        name = next((word for word in reversed(words) if role_by_name([word])), "")
        groups.setdefault(name, []).append(path)
    roles = {role_by_name([name]) for name in groups}
    return groups if "training" in roles and len(roles) > 1 and None not in roles else {}


def _is_override(word: str) -> bool:
    return "=" in word and not os.path.exists(word)


def _find(value: Any, key: str) -> Iterator[tuple[str, Any]]:
    """Yield the outermost datasets and loaders, with their keys."""
    if _kind(value):
        yield key, value
    elif isinstance(value, params.Params | Mapping):
        children = value.IterParams() if isinstance(value, params.Params) else value.items()
        for name, child in children:
            yield from _find(child, f"{key}.{name}".lstrip("."))
    elif isinstance(value, list | tuple):
        for index, child in enumerate(value):
            yield from _find(child, f"{key}[{index}]")


def _kind(value: Any) -> type | None:
    """Say whether `value` is or describes a `Dataset` or a `Loader`, without building it."""
    if isinstance(value, Mapping):
        is_known = isinstance(value.get("class"), str) and value["class"] in DATASETS
        return Dataset if is_known else None
    made = value.Get("cls") if isinstance(value, params.InstantiableParams) else type(value)
    if not isinstance(made, type):
        made = getattr(made, "__annotations__", {}).get("return")
    bases = made.__mro__ if isinstance(made, type) else ()
    return next((kind for kind in (Dataset, Loader) if kind in bases), None)


def _calls_a_function(value: Any) -> bool:
    return isinstance(value, params.InstantiableParams) and not isinstance(value.Get("cls"), type)


def _dataset_of(loader: Any) -> Any:
    """Return a loader's dataset, or the loader itself if that is only known once it is built."""
    if isinstance(loader, params.Params) and not _calls_a_function(loader) and "dataset" in loader:
        return loader.Get("dataset")
    return loader


def _choose(path: str, keys: list[str], may_choose: bool) -> str:
    if not keys or (len(keys) > 1 and not may_choose):
        raise ToolkitValueError(f"Cannot tell which dataset of {path} is meant. {_hint(keys)}")
    if len(keys) > 1:
        say(f"Using {keys[0]!r}. {_hint(keys)}", stderr=True)
    return keys[0]


def _hint(keys: Collection[str]) -> str:
    if not keys:
        return "None was found; if a function makes it, give its key after the file."
    if "" in keys:
        return "The whole config is one, so give no key."
    return f"To choose, give one of these keys after the file: {', '.join(keys)}."


def _build(value: Any) -> Any:
    if isinstance(value, params.InstantiableParams):
        value = value.Instantiate()
        return value() if isinstance(value, functools.partial) else value
    if isinstance(value, Mapping):  # A RETURNN dict, in which there may be nodes.
        return {key: _build(item) for key, item in value.items()}
    return [_build(item) for item in value] if isinstance(value, list) else value
