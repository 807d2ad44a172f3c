"""Vocabularies of subwords: by subword-nmt's files, SentencePiece or a Hugging Face tokenizer."""

import bisect
import itertools
import json
import math
from collections.abc import Callable, Iterator, Mapping, Sequence
from typing import Any, ClassVar, TypeAlias

import numpy as np

from toolkit._errors import ToolkitTypeError, ToolkitValueError, warn
from toolkit._extras import require
from toolkit.datasets._base._errors import DataError, MissingFileError
from toolkit.datasets._bytes._content import (
    read_bytes,
    read_literal,
    read_numbered_lines,
    read_text,
)
from toolkit.datasets._bytes._files import is_file, is_folder
from toolkit.datasets._bytes._paths import FilePath, beside, inside
from toolkit.datasets._text._vocabulary import Ids, Label, Vocabulary, labels_from_dict

_END = "</w>"
_JOINER = "@@"
_MOST_CACHED_WORDS = 1 << 18
_SPACE = "\u2581"
_MOST_LATTICES = 1 << 16

# For each place in a word, the pieces that end there: starts, ids and cumulative probabilities.
_Lattice: TypeAlias = list[tuple[list[int], list[int], list[float]]]

_ROLES = ("unk_token", "bos_token", "eos_token", "pad_token")
_NO_SAMPLING = (
    "its draws could not be repeated on a resume. SentencePieces and SamplingBytePairEncoding "
    "can sample"
)


class BytePairEncoding(Vocabulary):
    """Subwords, by the merges that subword-nmt learns. All but a word's last piece end in `@@`.

    A word such as `$number` stays whole, and so does a group in braces after it.

    Args:
        vocab_file: A dict from piece to id, or one piece per line.
        bpe_file: One merge per line, as `left right`, earliest first.
    """

    bpe_file: FilePath

    _refused_options: ClassVar = {"single_whitespace_split": "pieces never hold whitespace"}

    def __init__(
        self, vocab_file: FilePath | None = None, *, bpe_file: FilePath, **options: Any
    ) -> None:
        super().__init__(vocab_file, single_whitespace_split=False, **options)
        self.bpe_file = bpe_file
        self._end_is_fused, merges = _read_merges(bpe_file)
        self._ranks = {pair: rank for rank, pair in enumerate(dict.fromkeys(merges))}
        self._halves = {"".join(pair): pair for pair in dict.fromkeys(reversed(merges))}
        self._known = frozenset(self.labels)
        self._cache: dict[str, list[str]] = {}

    def encode(self, text: str) -> list[int]:
        """Return the ids of `text`, followed by `seq_postfix`."""
        pieces: list[str] = []
        after_category = in_braces = False
        for word in text.split():
            if word[0] == "$" and len(word) > 1:
                after_category = True
            elif after_category and word[0] == "{":
                in_braces = True
            elif not in_braces or word[0] == "}":
                after_category = in_braces = False
                pieces += self._cache.get(word) or self._split(word)
                continue
            pieces.append(word)
        return self._look_up(pieces)

    def decode(self, ids: Ids) -> str:
        """Return the text of some ids, with the pieces joined into words."""
        return super().decode(ids).replace(f"{_JOINER} ", "").removesuffix(_JOINER)

    def _split(self, word: str) -> list[str]:
        *inner, last = self._merge(word)
        pieces = [piece for merged in inner for piece in self._known_pieces(merged, final=False)]
        pieces += self._known_pieces(last, final=True)
        if len(self._cache) >= _MOST_CACHED_WORDS:
            self._cache.clear()
        self._cache[word] = pieces
        return pieces

    def _merge(self, word: str) -> list[str]:
        symbols = [*word[:-1], word[-1] + _END] if self._end_is_fused else [*word, _END]
        while pairs := [pair for pair in itertools.pairwise(symbols) if pair in self._ranks]:
            left, right = min(pairs, key=self._ranks.__getitem__)
            merged: list[str] = []
            for symbol in symbols:
                if symbol == right and merged and merged[-1] == left:
                    merged[-1] += symbol
                else:
                    merged.append(symbol)
            symbols = merged
        last = symbols.pop().removesuffix(_END)
        return [*symbols, last] if last else symbols

    def _known_pieces(self, piece: str, *, final: bool) -> Iterator[str]:
        """Undo merges until each piece is in the vocabulary, or was never merged."""
        label = piece if final else piece + _JOINER
        halves = self._halves.get(piece + _END if final else piece)
        if label in self._known or halves is None:
            yield label
            return
        left, right = halves
        yield from self._known_pieces(left, final=False)
        yield from self._known_pieces(right[: -len(_END)] if final else right, final=final)


def _read_merges(path: FilePath) -> tuple[bool, list[tuple[str, str]]]:
    """Return whether a word's end is fused to its last character, and the merges."""
    lines = list(read_numbered_lines(path))
    if not lines:
        raise DataError("expected one merge per line, found an empty file.", file=path)
    version = "0.1"
    if lines[0][1].startswith("#version:"):
        version = lines.pop(0)[1].removeprefix("#version:").strip().removesuffix(".0")
    if version not in ("0.1", "0.2"):
        raise DataError(f"expected merges of version 0.1 or 0.2, found {version!r}.", file=path)
    merges = []
    for number, line in lines:
        match line.split():
            case [left, right]:
                merges.append((left, right))
            case _:
                problem = f"expected a merge of two symbols, found {line!r:.100}."
                raise DataError(problem, file=path, line=number)
    return version == "0.2", merges


class SamplingBytePairEncoding(Vocabulary):
    """Cuts each word into known pieces: the longest that fit, or at random shorter ones.

    A dataset draws anew in each epoch. Outside one, call `encode(text, rng)`.

    Args:
        vocab_file: A dict from piece to id, or one piece per line.
        breadth_prob: The chance, wherever a piece could end or go on, that it ends.
        label_postfix_merge_symbol: Ends all but a word's last piece. The default is `@@`.
        word_prefix_symbol: Instead of that, starts each word, as `\u2581` does in SentencePiece.
    """

    breadth_prob: float

    _refused_options: ClassVar = {"single_whitespace_split": "pieces never hold whitespace"}

    def __init__(
        self,
        vocab_file: FilePath | None = None,
        breadth_prob: float = 0.0,
        *,
        label_postfix_merge_symbol: str | None = None,
        word_prefix_symbol: str | None = None,
        **options: Any,
    ) -> None:
        super().__init__(vocab_file, single_whitespace_split=False, **options)
        if not isinstance(breadth_prob, int | float) or not 0 <= breadth_prob <= 1:
            raise ToolkitValueError(
                f"SamplingBytePairEncoding: breadth_prob must be from 0 to 1; "
                f"found {breadth_prob!r}."
            )
        if label_postfix_merge_symbol and word_prefix_symbol:
            raise ToolkitValueError(
                "SamplingBytePairEncoding takes label_postfix_merge_symbol or word_prefix_symbol; "
                "found both."
            )
        self.breadth_prob = breadth_prob
        self._draws = breadth_prob > 0
        self._word_start = word_prefix_symbol or ""
        self._joiner = "" if word_prefix_symbol else label_postfix_merge_symbol or "@@"
        self._longest = max(map(len, self._ids))

    def encode(self, text: str, rng: np.random.Generator | None = None) -> list[int]:
        """Return the ids of `text`, followed by `seq_postfix`. Without `rng`, nothing is drawn."""
        ids = []
        for word in text.split():
            if pieces := self._cut(self._word_start + word, rng):
                ids += pieces
            elif self.unknown_label_id is not None:
                ids.append(self.unknown_label_id)
            else:
                raise DataError(
                    f"{word!r} cannot be cut into pieces of {self!r}. Add its characters, or set "
                    "unknown_label."
                )
        return [*ids, *self.seq_postfix]

    def decode(self, ids: Ids) -> str:
        """Return the text of some ids, with the pieces joined into words."""
        if self._word_start:
            return "".join(self._names(ids)).replace(self._word_start, " ").strip()
        return super().decode(ids).replace(f"{self._joiner} ", "").removesuffix(self._joiner)

    def _cut(self, word: str, rng: np.random.Generator | None) -> list[int]:
        # From the back: at each place, the pieces after which the rest of the word can be cut too.
        choices: dict[int, list[tuple[int, int]]] = {len(word): []}
        for start in reversed(range(len(word))):
            for end in range(start + 1, min(start + self._longest, len(word)) + 1):
                label = word[start:end] + self._joiner * (end < len(word))
                if end in choices and label in self._ids:
                    choices.setdefault(start, []).append((end, self._ids[label]))
        ids, at = [], 0
        while options := choices.get(at):
            shorter = (each for each in options[:-1] if rng and rng.random() < self.breadth_prob)
            at, number = next(shorter, options[-1])
            ids.append(number)
        return ids


class SentencePieces(Vocabulary):
    """Subwords, by a SentencePiece model. Needs the `sentencepiece` package.

    Args:
        model_file: The `.model` file.
        model_proto: That file's bytes, instead of its path.
        add_bos: Put the model's `<s>` before each sequence.
        add_eos: Put the model's `</s>` after each sequence.
        reverse: Reverse the pieces, before `<s>` and `</s>` are added.
        seq_postfix: Ids to append to every sequence.
        control_symbols: A dict from name to label; sets `control_symbol_ids`.
        user_defined_symbols: A dict from name to label; sets `user_defined_symbol_ids`.
        enable_sampling: Cut each text in another way in each epoch.
        nbest_size: A unigram model draws among this many likeliest cuts. The default, -1, is all.
        alpha: For a unigram model, 0 makes all cuts equally likely, and 1 as likely as it finds
            them. For a BPE model, the chance that a merge is passed over. The default is 0.1.
    """

    add_bos: bool
    add_eos: bool
    reverse: bool

    _refused_options: ClassVar = {
        **dict.fromkeys(("out_type", "return_type", "emit_unk_piece"), "encode always gives ids"),
        "num_threads": "use the loader's num_workers",
    }

    def __init__(
        self,
        model_file: FilePath | None = None,
        *,
        model_proto: bytes | None = None,
        add_bos: bool = False,
        add_eos: bool = False,
        reverse: bool = False,
        seq_postfix: Sequence[int] | None = None,
        control_symbols: Mapping[str, Label] | None = None,
        user_defined_symbols: Mapping[str, Label] | None = None,
        enable_sampling: bool = False,
        nbest_size: int | None = None,
        alpha: float | None = None,
    ) -> None:
        if enable_sampling and nbest_size in (0, 1):
            raise ToolkitValueError(
                f"SentencePieces: enable_sampling needs an nbest_size above 1, or -1 for all "
                f"cuts; found {nbest_size}."
            )
        for option, value in (("nbest_size", nbest_size), ("alpha", alpha)):
            if value is not None and not enable_sampling:
                warn(f"SentencePieces: {option} has no effect: enable_sampling is not set.")
        if (model_file is None) == (model_proto is None):
            raise ToolkitTypeError("SentencePieces needs either model_file or model_proto.")
        library = require("sentencepiece", purpose="SentencePieces")
        proto = model_proto if model_file is None else read_bytes(model_file)
        self._model = model = library.SentencePieceProcessor()
        try:
            model.LoadFromSerializedProto(proto)
        except (RuntimeError, OSError, ValueError) as error:
            problem = f"expected a SentencePiece model, found something else ({error})."
            raise DataError(problem, file=model_file) from None
        super().__init__(
            labels=model.id_to_piece(list(range(model.get_piece_size()))),
            unknown_label=model.unk_id(),
            bos_label=model.bos_id(),
            eos_label=model.eos_id(),
            pad_label=model.pad_id(),
            seq_postfix=seq_postfix,
            control_symbols=control_symbols,
            user_defined_symbols=user_defined_symbols,
        )
        self.vocab_file = model_file
        self.add_bos, self.add_eos, self.reverse = add_bos, add_eos, reverse
        self._before = self._marker("add_bos", self.bos_label_id) if add_bos else []
        self._after = self._marker("add_eos", self.eos_label_id) if add_eos else []
        self._draws = bool(enable_sampling)
        if self._draws:
            alpha = 0.1 if alpha is None else alpha
            self._sampler = PieceSampler(model, nbest_size=nbest_size or -1, alpha=alpha)

    def encode(self, text: str, rng: np.random.Generator | None = None) -> list[int]:
        """Return the ids of `text`, followed by `seq_postfix`. Without `rng`, nothing is drawn."""
        ids = self._sampler.sample(text, rng) if rng and self._draws else self._model.encode(text)
        ids = ids[::-1] if self.reverse else ids
        return [*self._before, *ids, *self._after, *self.seq_postfix]

    def decode(self, ids: Ids) -> str:
        """Return the text of some ids, without control symbols."""
        numbers = self._checked(ids)[:: -1 if self.reverse else 1]
        return str(self._model.decode(numbers)) if numbers else ""

    def _marker(self, option: str, label_id: int | None) -> list[int]:
        if label_id is None:
            problem = f"{option} is set, but the model was trained without that symbol."
            raise DataError(problem, file=self.vocab_file)
        return [label_id]


class PieceSampler:
    """Other ways to cut a text into a SentencePiece model's pieces, with the library's chances.

    Its own sampler cannot be used: in some versions, one seed gives other draws in each process,
    and a resumed run would get other data. This starts from the likeliest cut, so that the library
    normalizes and finds what is unknown.
    """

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
        if len(self._lattices) >= _MOST_LATTICES:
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


class HuggingFaceTokenizer(Vocabulary):
    """A Hugging Face tokenizer. Needs the `tokenizers` package; downloads and runs nothing.

    Sequences get the tokenizer's special tokens, and are neither truncated nor padded.

    Args:
        huggingface_repo_dir: A `tokenizer.json`, or the folder that holds one.
        tokenizer: A loaded tokenizer of `tokenizers` or `transformers`, instead of a folder.
        map_bos_to_eos: Give `bos_label_id` the value of `eos_label_id`.
        text_preprocessing: A function that is applied to text before it is encoded.
        add_special_tokens: Tokens to add to the vocabulary.
        seq_postfix: Ids to append to every sequence.
        bpe_dropout: Must be 0.
    """

    text_preprocessing: Callable[[str], str] | None

    def __init__(
        self,
        huggingface_repo_dir: FilePath | None = None,
        *,
        tokenizer: Any = None,
        map_bos_to_eos: bool = False,
        text_preprocessing: Callable[[str], str] | None = None,
        add_special_tokens: Sequence[str] | None = None,
        seq_postfix: Sequence[int] | None = None,
        bpe_dropout: float = 0.0,
    ) -> None:
        if bpe_dropout:
            raise ToolkitValueError(f"The option 'bpe_dropout' is not supported: {_NO_SAMPLING}.")
        if (huggingface_repo_dir is None) == (tokenizer is None):
            raise ToolkitTypeError(
                "HuggingFaceTokenizer needs either huggingface_repo_dir or tokenizer."
            )
        file = None if huggingface_repo_dir is None else _find(huggingface_repo_dir)
        added = list(add_special_tokens or ())
        if file is None:
            self._tokenizer, unknown = _adopt(tokenizer, added)
            roles = {role: getattr(tokenizer, role, None) for role in _ROLES}
        else:
            self._tokenizer, unknown = _build(read_text(file), added, file)
            roles = _read_roles(file)
        labels = labels_from_dict(self._tokenizer.get_vocab(), file=file, gaps=True)
        ids = {role: labels.ids.get(token) for role, token in roles.items() if token}
        super().__init__(
            labels=labels.names,
            unknown_label=ids.get("unk_token", labels.ids.get(unknown or "")),
            bos_label=ids.get("eos_token" if map_bos_to_eos else "bos_token"),
            eos_label=ids.get("eos_token"),
            pad_label=ids.get("pad_token"),
            seq_postfix=seq_postfix,
        )
        self.vocab_file = file
        self.text_preprocessing = text_preprocessing

    def encode(self, text: str) -> list[int]:
        """Return the ids of `text`, followed by `seq_postfix`."""
        if self.text_preprocessing:
            text = self.text_preprocessing(text)
        encoding = self._tokenizer.encode(text)
        return [*getattr(encoding, "ids", encoding), *self.seq_postfix]

    def decode(self, ids: Ids) -> str:
        """Return the text of some ids, without special tokens."""
        return str(self._tokenizer.decode(self._checked(ids), skip_special_tokens=True))


def _find(path: FilePath) -> FilePath:
    file = inside(path, "tokenizer.json") if is_folder(path) else inside(path)
    if not is_file(file):
        raise MissingFileError(
            "there is no such file, and nothing is downloaded. Save the tokenizer with "
            "`save_pretrained(folder)` and give that folder, or pass it as `tokenizer`.",
            file=file,
        )
    return file


def _adopt(tokenizer: Any, added: list[str]) -> tuple[Any, str | None]:
    """Copy a loaded tokenizer where it can be copied, so that the user's stays as it is."""
    backend = getattr(tokenizer, "backend_tokenizer", tokenizer)
    if hasattr(backend, "to_str"):
        return _build(backend.to_str(), added, None)
    if not hasattr(tokenizer, "get_vocab"):
        raise ToolkitTypeError(f"Expected a Hugging Face tokenizer, found {tokenizer!r:.100}.")
    if added:
        raise ToolkitValueError(
            f"The option 'add_special_tokens' is not supported for a {type(tokenizer).__name__}. "
            "Add the tokens before you pass it."
        )
    return tokenizer, None


def _build(text: str, added: list[str], file: FilePath | None) -> tuple[Any, str | None]:
    """Return the tokenizer that some JSON describes, and its model's unknown token."""
    library = require("tokenizers", purpose="HuggingFaceTokenizer")
    try:
        description: dict[str, Any] = {**json.loads(text), "padding": None, "truncation": None}
        if description["model"].get("dropout"):
            raise ValueError(f"it has BPE dropout, but {_NO_SAMPLING}")
        tokenizer = library.Tokenizer.from_str(json.dumps(description))
        tokenizer.add_special_tokens(added)
        # From version 1 of `tokenizers` on, only a compiled tokenizer encodes.
        tokenizer = tokenizer.compile() if hasattr(tokenizer, "compile") else tokenizer
    except Exception as error:  # Before version 1, the library raises plain `Exception`.
        raise DataError(f"expected a usable tokenizer.json: {error!r}.", file=file) from None
    return tokenizer, description["model"].get("unk_token")


def _read_roles(tokenizer_file: FilePath) -> dict[str, Any]:
    """Return the special tokens that `transformers` saves beside a tokenizer."""
    roles = {}
    for name in ("special_tokens_map.json", "tokenizer_config.json"):
        file = beside(tokenizer_file, name)
        saved = read_literal(file) if is_file(file) else {}
        for role in _ROLES:
            if isinstance(saved, dict) and (token := saved.get(role)):
                roles[role] = token.get("content") if isinstance(token, dict) else token
    return roles
