"""What the toolkit's other packages may use of `datasets`, beside its public names."""

from toolkit.datasets._dataset import as_dataset
from toolkit.datasets._inspection import _check
from toolkit.datasets._inspection._check import Findings
from toolkit.datasets._inspection._dump import dump
from toolkit.datasets._inspection._info import (
    Info,
    Lengths,
    LoaderInfo,
    describe_dataset,
    describe_loader,
)
from toolkit.datasets._inspection._recognize import dataset_options, is_hdf_name
from toolkit.datasets._inspection._selection import Selection, Tick, stored_rows
from toolkit.datasets._inspection._stats import KeyStats, measure
from toolkit.datasets._loading._ranks import rank_from_environment
from toolkit.datasets._loading._supervision import Place, Stage, supervised_by

__all__ = [
    "Findings",
    "Info",
    "KeyStats",
    "Lengths",
    "LoaderInfo",
    "Place",
    "Selection",
    "Stage",
    "Tick",
    "_check",
    "as_dataset",
    "dataset_options",
    "describe_dataset",
    "describe_loader",
    "dump",
    "is_hdf_name",
    "measure",
    "rank_from_environment",
    "stored_rows",
    "supervised_by",
]
