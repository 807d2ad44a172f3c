"""Datasets made of other datasets."""

from toolkit.datasets._wrappers._cached import CachedDataset
from toolkit.datasets._wrappers._combined import CombinedDataset
from toolkit.datasets._wrappers._concat import ConcatDataset
from toolkit.datasets._wrappers._concat_seqs import ConcatSeqsDataset
from toolkit.datasets._wrappers._distribute import DistributeFilesDataset
from toolkit.datasets._wrappers._meta import MetaDataset
from toolkit.datasets._wrappers._postprocessing import PostprocessingDataset
from toolkit.datasets._wrappers._stages import LaplaceOrdering, Sequential

__all__ = [
    "CachedDataset",
    "CombinedDataset",
    "ConcatDataset",
    "ConcatSeqsDataset",
    "DistributeFilesDataset",
    "LaplaceOrdering",
    "MetaDataset",
    "PostprocessingDataset",
    "Sequential",
]
