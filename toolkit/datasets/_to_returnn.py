"""The way from a RETURNN config to one of our datasets."""

import pkgutil
from typing import Any

from toolkit._extras import require
from toolkit.datasets._dataset import DatasetLike


def to_returnn(dataset: DatasetLike) -> dict[str, Any]:
    """Describe a dataset for RETURNN's training, as in `train = to_returnn(AudioDataset(...))`."""
    require("returnn", purpose="to_returnn")
    kind = pkgutil.resolve_name("toolkit._integrations._returnn_training:ToolkitDataset")
    return {"class": kind, "dataset": dataset}
