"""The toolkit's own registries. Their entries are lazy, so this imports no dataset."""

from toolkit import _catalog
from toolkit.registry._registry import built_in


def _of_rows(rows: tuple[_catalog.Row, ...]) -> dict[str, str]:
    return {row.name: f"toolkit.datasets:{row.name}" for row in sorted(rows)}


_RETURNN = {name: f"toolkit._integrations._returnn:{name}" for name in _catalog.RETURNN_DATASETS}

DATASETS = built_in("datasets", _of_rows(_catalog.DATASETS) | _RETURNN)
MODELS = built_in("models")
built_in("loaders", {"Loader": "toolkit.datasets:Loader"})  # Lets a config say `class: Loader`.
VOCABULARIES = built_in("vocabularies", _of_rows(_catalog.VOCABULARIES))

_TRACKERS = {
    "mlflow": "toolkit._integrations._mlflow:MLflow",
    "tensorboard": "toolkit._integrations._tensorboard:TensorBoard",
    "wandb": "toolkit._integrations._wandb:WeightsAndBiases",
}
TRACKERS = built_in("trackers", _TRACKERS)
