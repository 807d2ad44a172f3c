"""Other ways to cut a text into a SentencePiece model's pieces, drawn as the library draws them.

The library's own sampler cannot be used: in some versions, one seed gives other draws in each
process, and a resumed run would get other data.
"""

import bisect
import itertools
import math
from collections.abc import Iterator
from typing import Any, TypeAlias

import numpy as np

from toolkit._errors import ToolkitValueError
from toolkit._extras import require

_SPACE = "\u2581"
_MOST_CACHED_WORDS = 1 << 16

# For each place in a word, the pieces that end there: starts, ids and cumulative probabilities.
_Lattice: TypeAlias = list[tuple[list[int], list[int], list[float]]]


class PieceSampler:
    """Starts from the likeliest cut, so that the library normalizes and finds what is unknown."""

    def __init__(self, model: Any, *, nbest_size: int, alpha: float) -> None:
        schema = require("sentencepiece.sentencepiece_model_pb2", purpose="Sampling subwords")
        proto = schema.ModelProto.FromString(model.serialized_model_proto())
        kind = schema.TrainerSpec.ModelType.Name(proto.trainer_spec.model_type).lower()
        if kind not in ("unigram", "bpe"):
            raise ToolkitValueError(
                f"SentencePieces: enable_sampling needs a unigram or a BPE model; found {kind!r}."
            )
        self._model, self._is_bpe = model, kind == "bpe"
        self._nbest_size, self._alpha = nbest_size, alpha
        normal = schema.ModelProto.SentencePiece.NORMAL
        self._texts = {n: each.piece for n, each in enumerate(proto.pieces) if each.type == normal}
        self._ids = {text: number for number, text in self._texts.items()}
        self._scores = [each.score for each in proto.pieces]
        self._longest = max(map(len, self._ids), default=1)
        self._pieces_span_words = any(_SPACE in text[1:] for text in self._ids)
        self._lattices: dict[str, _Lattice] = {}

    def sample(self, text: str, rng: np.random.Generator) -> list[int]:
        """Return the ids of one cut of `text`."""
        if self._nbest_size > 1 and not self._is_bpe:
            return self._one_of_the_best(text, rng)
        recut = self._merge_with_dropout if self._is_bpe else self._walk_lattice
        ids: list[int] = []
        for is_normal, run in itertools.groupby(self._model.encode(text), self._texts.__contains__):
            if not is_normal:
                ids += run
                continue
            for word in self._words("".join(map(self._texts.__getitem__, run))):
                ids += recut(word, rng)
        return ids

    def _words(self, text: str) -> Iterator[str]:
        first, *rest = [text] if self._pieces_span_words else text.split(_SPACE)
        return filter(None, [first, *(_SPACE + word for word in rest)])

    def _one_of_the_best(self, text: str, rng: np.random.Generator) -> list[int]:
        cuts: list[list[int]] = self._model.nbest_encode_as_ids(text, self._nbest_size) or [[]]
        scores = [self._alpha * sum(self._scores[number] for number in cut) for cut in cuts]
        return cuts[int(np.argmax(scores + rng.gumbel(size=len(cuts))))]

    def _walk_lattice(self, word: str, rng: np.random.Generator) -> list[int]:
        """Draw a cut with a chance proportional to its probability to the power `alpha`."""
        lattice = self._lattices.get(word) or self._build_lattice(word)
        ids, end = [], len(word)
        while end:
            starts, numbers, bounds = lattice[end]
            chosen = bisect.bisect(bounds, rng.random() * bounds[-1], hi=len(bounds) - 1)
            ids.append(numbers[chosen])
            end = starts[chosen]
        return ids[::-1]

    def _build_lattice(self, word: str) -> _Lattice:
        lattice: _Lattice = [([], [], [])]
        totals = {0: 0.0}  # The log of the summed weight of all cuts up to each place.
        for end in range(1, len(word) + 1):
            candidates = range(max(end - self._longest, 0), end)
            starts = [at for at in candidates if at in totals and word[at:end] in self._ids]
            numbers = [self._ids[word[at:end]] for at in starts]
            logs = [
                totals[at] + self._alpha * self._scores[number]
                for at, number in zip(starts, numbers, strict=True)
            ]
            top = max(logs, default=0.0)
            bounds = list(itertools.accumulate(math.exp(each - top) for each in logs))
            lattice.append((starts, numbers, bounds))
            if bounds:
                totals[end] = top + math.log(bounds[-1])
        if len(self._lattices) >= _MOST_CACHED_WORDS:
            self._lattices.clear()
        self._lattices[word] = lattice
        return lattice

    def _merge_with_dropout(self, word: str, rng: np.random.Generator) -> list[int]:
        """Merge the best pair again and again, but pass each over with the chance `alpha`."""
        pieces = list(word)
        ranks = [self._rank(left + right) for left, right in itertools.pairwise(pieces)]
        while (best := min(ranks, default=math.inf)) < math.inf:
            at = ranks.index(best)
            if rng.random() < self._alpha:
                ranks[at] = math.inf
                continue
            pieces[at : at + 2] = [pieces[at] + pieces[at + 1]]
            del ranks[at]
            for near in range(max(at - 1, 0), min(at + 1, len(ranks))):
                ranks[near] = self._rank(pieces[near] + pieces[near + 1])
        return [self._model.piece_to_id(piece) for piece in pieces]

    def _rank(self, piece: str) -> float:
        return -self._scores[self._ids[piece]] if piece in self._ids else math.inf
