"""Text corpora and vocabularies."""

from toolkit.datasets._text._bpe import BytePairEncoding
from toolkit.datasets._text._characters import CharacterTargets, Utf8ByteTargets
from toolkit.datasets._text._hugging_face import HuggingFaceTokenizer
from toolkit.datasets._text._lm import LmDataset
from toolkit.datasets._text._sentence_pieces import SentencePieces
from toolkit.datasets._text._translation import TranslationDataset, TranslationFactorsDataset
from toolkit.datasets._text._vocabulary import Vocabulary

__all__ = [
    "BytePairEncoding",
    "CharacterTargets",
    "HuggingFaceTokenizer",
    "LmDataset",
    "SentencePieces",
    "TranslationDataset",
    "TranslationFactorsDataset",
    "Utf8ByteTargets",
    "Vocabulary",
]
