"""Speech corpora."""

from toolkit.datasets._audio._librispeech import LibriSpeechCorpus
from toolkit.datasets._audio._ogg_zip import OggZipDataset
from toolkit.datasets._audio._sprint import SprintCacheDataset

__all__ = ["LibriSpeechCorpus", "OggZipDataset", "SprintCacheDataset"]
