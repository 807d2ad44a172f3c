"""The toolkit's own registries. Their entries are lazy, so this imports no dataset."""

from toolkit import _catalog
from toolkit.registry._registry import Registry


def _paths(rows: tuple[_catalog.Row, ...]) -> dict[str, str]:
    return {row.name: f"toolkit.datasets:{row.name}" for row in sorted(rows)}


_RETURNN = {name: f"toolkit._integrations._returnn:{name}" for name in _catalog.RETURNN_DATASETS}

DATASETS = Registry(_paths(_catalog.DATASETS) | _RETURNN, name="datasets")
MODELS = Registry(name="models")
# Lets a config say `class: Loader`.
_LOADERS = Registry({"Loader": "toolkit.datasets:Loader"}, name="loaders")
VOCABULARIES = Registry(_paths(_catalog.VOCABULARIES), name="vocabularies")
