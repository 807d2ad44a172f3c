"""Sequence datasets, their epoch orders, and batches."""

from toolkit.datasets._audio._librispeech import LibriSpeechCorpus
from toolkit.datasets._audio._ogg_zip import OggZipDataset
from toolkit.datasets._audio._sprint import SprintCacheDataset
from toolkit.datasets._dataset import Dataset
from toolkit.datasets._errors import DataError
from toolkit.datasets._hdf._dataset import HDFDataset
from toolkit.datasets._hdf._normalization import NormalizationData
from toolkit.datasets._hdf._simple_writer import SimpleHDFWriter
from toolkit.datasets._hdf._writer import HDFWriter
from toolkit.datasets._loading._batch import Batch
from toolkit.datasets._loading._loader import Loader
from toolkit.datasets._memory._dummy import DummyDataset, DummyDatasetMultipleDataKeys
from toolkit.datasets._memory._generating import GeneratingDataset
from toolkit.datasets._memory._map import MapDataset
from toolkit.datasets._memory._static import StaticDataset
from toolkit.datasets._memory._task12ax import Task12AXDataset
from toolkit.datasets._spec import Seq, Spec
from toolkit.datasets._text._bpe import BytePairEncoding
from toolkit.datasets._text._characters import CharacterTargets, Utf8ByteTargets
from toolkit.datasets._text._hugging_face import HuggingFaceTokenizer
from toolkit.datasets._text._lm import LmDataset
from toolkit.datasets._text._sentence_pieces import SentencePieces
from toolkit.datasets._text._translation import TranslationDataset, TranslationFactorsDataset
from toolkit.datasets._text._vocabulary import Vocabulary
from toolkit.datasets._wrappers._cached import CachedDataset
from toolkit.datasets._wrappers._combined import CombinedDataset
from toolkit.datasets._wrappers._concat import ConcatDataset
from toolkit.datasets._wrappers._concat_seqs import ConcatSeqsDataset
from toolkit.datasets._wrappers._distribute import DistributeFilesDataset
from toolkit.datasets._wrappers._meta import MetaDataset
from toolkit.datasets._wrappers._postprocessing import PostprocessingDataset
from toolkit.datasets._wrappers._stages import LaplaceOrdering, Sequential

__all__ = [
    "Batch",
    "BytePairEncoding",
    "CachedDataset",
    "CharacterTargets",
    "CombinedDataset",
    "ConcatDataset",
    "ConcatSeqsDataset",
    "DataError",
    "Dataset",
    "DistributeFilesDataset",
    "DummyDataset",
    "DummyDatasetMultipleDataKeys",
    "GeneratingDataset",
    "HDFDataset",
    "HDFWriter",
    "HuggingFaceTokenizer",
    "LaplaceOrdering",
    "LibriSpeechCorpus",
    "LmDataset",
    "Loader",
    "MapDataset",
    "MetaDataset",
    "NormalizationData",
    "OggZipDataset",
    "PostprocessingDataset",
    "SentencePieces",
    "Seq",
    "Sequential",
    "SimpleHDFWriter",
    "Spec",
    "SprintCacheDataset",
    "StaticDataset",
    "Task12AXDataset",
    "TranslationDataset",
    "TranslationFactorsDataset",
    "Utf8ByteTargets",
    "Vocabulary",
]
