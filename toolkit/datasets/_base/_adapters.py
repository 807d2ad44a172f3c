"""Other libraries' objects, known by the name of their class, and who adapts each."""

import pkgutil
import sys
from collections.abc import Callable, Mapping
from typing import Any

# `adapter(dataset) -> Dataset`, wherever a dataset is expected.
DATASET_ADAPTERS = {
    "returnn.datasets.basic.Dataset": "toolkit._integrations._returnn:adopt",
}
# `adapter(source, *, dataset, keys, spec, tag) -> Rows | None`, for `MapDataset`. With None, the
# source is read item by item, like any other.
SOURCE_ADAPTERS = {
    "datasets.arrow_dataset.Dataset": "toolkit._integrations._hf_datasets:arrow_rows",
}


def adapter_for(value: object, table: Mapping[str, str]) -> Callable[..., Any] | None:
    """Import the adapter of `value`'s class or of its nearest base, if `table` has one."""
    for kind in type(value).__mro__:
        if path := table.get(f"{kind.__module__}.{kind.__qualname__}"):
            adapter: Callable[..., Any] = pkgutil.resolve_name(path)
            return adapter
    return None


def with_plain_paths(value: Any) -> Any:
    """Replace each of RETURNN's `CachedFile`s in nested options by the path that it stands for."""
    if (module := sys.modules.get("returnn.util.file_cache")) is None:
        return value
    if isinstance(value, module.CachedFile):
        return value.filename
    if type(value) is dict:
        return {key: with_plain_paths(item) for key, item in value.items()}
    return type(value)(map(with_plain_paths, value)) if type(value) in (list, tuple) else value
