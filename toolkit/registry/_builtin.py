"""The toolkit's own registries. Their entries are lazy, so this imports no dataset."""

from toolkit.registry._registry import Registry

_DATASET_CLASSES = (
    "CachedDataset",
    "CombinedDataset",
    "ConcatDataset",
    "ConcatSeqsDataset",
    "DistributeFilesDataset",
    "DummyDataset",
    "DummyDatasetMultipleDataKeys",
    "HDFDataset",
    "LibriSpeechCorpus",
    "LmDataset",
    "MapDataset",
    "MetaDataset",
    "OggZipDataset",
    "PostprocessingDataset",
    "SprintCacheDataset",
    "StaticDataset",
    "Task12AXDataset",
    "TranslationDataset",
    "TranslationFactorsDataset",
)
_VOCABULARY_CLASSES = (
    "BytePairEncoding",
    "CharacterTargets",
    "HuggingFaceTokenizer",
    "SentencePieces",
    "Utf8ByteTargets",
    "Vocabulary",
)

DATASETS = Registry(
    {name: f"toolkit.datasets:{name}" for name in _DATASET_CLASSES}, name="datasets"
)
MODELS = Registry(name="models")
# Lets a config say `class: Loader`.
_LOADERS = Registry({"Loader": "toolkit.datasets:Loader"}, name="loaders")
VOCABULARIES = Registry(
    {name: f"toolkit.datasets:{name}" for name in _VOCABULARY_CLASSES}, name="vocabularies"
)
