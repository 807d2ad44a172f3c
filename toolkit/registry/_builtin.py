"""The toolkit's own registries. Their entries are lazy, so this imports no dataset."""

from toolkit.registry._registry import Registry

_DATASET_CLASSES = ("MapDataset",)
_VOCABULARY_CLASSES: tuple[str, ...] = ()

DATASETS = Registry(
    {name: f"toolkit.datasets:{name}" for name in _DATASET_CLASSES}, name="datasets"
)
MODELS = Registry(name="models")
VOCABULARIES = Registry(
    {name: f"toolkit.datasets:{name}" for name in _VOCABULARY_CLASSES}, name="vocabularies"
)
