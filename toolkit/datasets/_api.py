"""What the toolkit's other packages may use of `datasets`, beside its public names."""

from toolkit.datasets._dataset import as_dataset
from toolkit.datasets._errors import tag_being_read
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
from toolkit.datasets._inspection._show import show_sequences
from toolkit.datasets._inspection._stats import KeyStats, measure
from toolkit.datasets._loading._handle import (
    BatchAddress,
    LoaderHandle,
    SequenceAddress,
    Stage,
    Supervisor,
    supervised_by,
    supervisor,
)
from toolkit.datasets._loading._loader import handle_of
from toolkit.datasets._loading._ranks import rank_from_environment

__all__ = [
    "BatchAddress",
    "Findings",
    "Info",
    "KeyStats",
    "Lengths",
    "LoaderHandle",
    "LoaderInfo",
    "Selection",
    "SequenceAddress",
    "Stage",
    "Supervisor",
    "Tick",
    "_check",
    "as_dataset",
    "dataset_options",
    "describe_dataset",
    "describe_loader",
    "dump",
    "handle_of",
    "is_hdf_name",
    "measure",
    "rank_from_environment",
    "show_sequences",
    "stored_rows",
    "supervised_by",
    "supervisor",
    "tag_being_read",
]
