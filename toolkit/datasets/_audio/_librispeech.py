"""The LibriSpeech corpus, as it is published."""

import glob
import re
from collections.abc import Iterator, Mapping, Sequence
from typing import Any, Literal, NamedTuple, Unpack

import numpy as np

from toolkit._errors import ToolkitValueError
from toolkit.datasets._audio._features import AudioFeatures
from toolkit.datasets._audio._recordings import Archive, Folder, Utterance
from toolkit.datasets._audio._speech import SpeechDataset, SpeechRows
from toolkit.datasets._base._errors import DataError, MissingFileError, blaming, is_url
from toolkit.datasets._base._run_seed import run_version
from toolkit.datasets._base._spec import Indices
from toolkit.datasets._bytes._files import find_files, mixed_splits
from toolkit.datasets._bytes._media import Span
from toolkit.datasets._bytes._paths import FilePath, absolute, inside
from toolkit.datasets._core._views import Selected
from toolkit.datasets._dataset import DatasetOptions
from toolkit.datasets._order import EpochWiseFilter, epoch_range
from toolkit.datasets._text._vocabulary import Cleaning, Vocabulary, as_cleaner

_TRANSCRIPTION = re.compile(r"(\d+)-(\d+)-(\d+)(?:\s(.*))?")
_SHORTHANDS = {"bpe": "BytePairEncoding", "chars": "CharacterTargets"}


class LibriSpeechCorpus(SpeechDataset):
    """LibriSpeech's folders of FLAC files. Needs the `audio` extra.

    The keys are "data" (audio features), "classes" (the text's ids) and "raw" (the text).
    Orders sort by the number of characters in the text.

    Args:
        path: The folder that holds `train-clean-100`, `dev-other` and so on.
        prefix: Chooses the parts whose names start with it, such as "train" or "dev-clean".
        audio: The options of the features, such as `{"features": "raw"}`. None leaves out "data".
        targets: A vocabulary, or a dict that describes one. None leaves out "classes".
        bpe: The options of a `BytePairEncoding`, instead of `targets`.
        chars: The options of a `CharacterTargets`, instead of `targets`.
        orth_post_process: Applied to the text first: a function, a name such as "lowercase", or
            a list of them.
        use_zip: Each part is an archive `PART.zip` that holds `LibriSpeech/PART/`.
        use_ogg: The audio files end in `.flac.ogg`.
        seq_tag_format: Makes a tag of `subdir`, `speaker`, `chapter` and `seq`.
        fixed_random_subset: A count or a fraction; the dataset has only that many sequences.
        epoch_wise_filter: Keeps some parts or the shortest sequences in some epochs, as in `{(1,
            5): {"subdirs": [...], "max_mean_len": 75, "use_new_filter": True}}`. Without
            "use_new_filter", the epoch is sorted by length and halved, at least once, until the
            mean fits.
    """

    path: FilePath
    prefix: str
    subdirs: list[str]

    def __init__(
        self,
        path: FilePath,
        prefix: str,
        audio: AudioFeatures | Mapping[str, Any] | None,
        *,
        targets: Vocabulary | Mapping[str, Any] | Literal["bpe", "chars"] | None = None,
        bpe: Mapping[str, Any] | None = None,
        chars: Mapping[str, Any] | None = None,
        orth_post_process: Cleaning = None,
        use_zip: bool = False,
        use_ogg: bool = False,
        seq_tag_format: str = "%(subdir)s-%(speaker)i-%(chapter)i-%(seq)04i",
        fixed_random_subset: int | float | None = None,
        epoch_wise_filter: Mapping[Any, Mapping[str, Any]] | None = None,
        **options: Unpack[DatasetOptions],
    ) -> None:
        super().__init__(**options)
        self.path, self.prefix = inside(path), prefix
        self._tag_format = self._checked_format(seq_tag_format)
        self._clean = as_cleaner(orth_post_process, option="orth_post_process")
        self._extension = ".flac.ogg" if use_ogg else ".flac"
        vocabulary = self._chosen_vocabulary(targets, {"bpe": bpe, "chars": chars})
        self._choose_outputs(audio, vocabulary, None, ["raw"])

        with blaming(dataset=self.name):
            self.subdirs = self._find_subdirs(use_zip)
            found = [self._read_subdir(each, use_zip) for each in self.subdirs]
        self._join(found, fixed_random_subset)
        parts = np.repeat(np.arange(len(found)), list(map(len, found)))
        parts = parts[self._corpus.indices] if isinstance(self._corpus, Selected) else parts
        self._epoch_filter = Curriculum(epoch_wise_filter, self.subdirs, parts, dataset=self.name)

    def _chosen_vocabulary(
        self,
        targets: Vocabulary | Mapping[str, Any] | str | None,
        shorthands: Mapping[str, Mapping[str, Any] | None],
    ) -> Vocabulary | Mapping[str, Any] | None:
        given = {name: options for name, options in shorthands.items() if options is not None}
        if not given and not isinstance(targets, str):
            return targets
        if len(given) == 1 and targets in (None, *given):
            ((name, options),) = given.items()
            return {"class": _SHORTHANDS[name], **options}
        raise ToolkitValueError(
            f"Dataset {self.name!r} needs one vocabulary: as targets, as bpe or as chars. "
            f"Found targets={targets!r} with {' and '.join(given) or 'neither of the others'}."
        )

    def _checked_format(self, tag_format: str) -> str:
        try:
            tag_format % {"subdir": "", "speaker": 0, "chapter": 0, "seq": 0}
        except (KeyError, TypeError, ValueError) as error:
            raise ToolkitValueError(
                f"Dataset {self.name!r}: seq_tag_format can use %(subdir)s, %(speaker)i, "
                f"%(chapter)i and %(seq)i; found {tag_format!r} ({error!r})."
            ) from None
        return tag_format

    def _find_subdirs(self, use_zip: bool) -> list[str]:
        start = glob.escape(self.prefix)
        if use_zip:
            found = {name.removesuffix(".zip") for name in self._matching(f"{start}*.zip")}
        else:
            folders = f"{start}*/*/*/*.trans.txt" if is_url(self.path) else f"{start}*/"
            found = {name.split("/")[0] for name in self._matching(folders)}
        if run_version() >= 3 and (two := mixed_splits(sorted(found))):
            raise DataError(
                f"prefix={self.prefix!r} chooses several splits, such as {two[0]!r} and "
                f"{two[1]!r}. Choose one, as in prefix='train'; ConcatDataset joins several.",
                file=self.path,
            )
        if found:
            return sorted(found)
        others = sorted(self._matching("*"))
        raise MissingFileError(
            f"expected {'archives' if use_zip else 'folders'} whose names start with "
            f"{self.prefix!r}, found {others[:10] or 'nothing'}. Check path, prefix and use_zip.",
            file=self.path,
        )

    def _matching(self, pattern: str) -> list[str]:
        """Return the names that match, relative to `path`. At a URL, only files have names."""
        if not is_url(self.path):
            return glob.glob(pattern, root_dir=self.path)
        root = absolute(self.path).rstrip("/")
        try:
            found = find_files(f"{root}/{pattern}", "path", dataset=self.name)
        except MissingFileError:
            return []
        return ["/".join(str(name).split("/")[-1 - pattern.count("/") :]) for name in found]

    def _read_subdir(self, subdir: str, use_zip: bool) -> SpeechRows:
        store: Folder | Archive
        if use_zip:
            store = Archive(inside(self.path, f"{subdir}.zip"), dataset=self.name)
            root = f"LibriSpeech/{subdir}"
            names = [name for name in store.names() if name.startswith(f"{root}/")]
        else:
            store, root = Folder(self.path), subdir
            names = self._matching(f"{glob.escape(root)}/*/*/*.trans.txt")
        files = [name for name in names if name.endswith(".trans.txt")]
        texts = dict(entry for name in files for entry in self._transcriptions(store, name))
        if not texts:
            problem = "expected transcriptions in SPEAKER/CHAPTER/*.trans.txt, found none."
            raise DataError(problem, file=store.path(root))
        utterances = []
        for (speaker, chapter, seq), text in sorted(texts.items()):
            fields = {"subdir": subdir, "speaker": speaker, "chapter": chapter, "seq": seq}
            file = f"{root}/{speaker}/{chapter}/{speaker}-{chapter}-{seq:04}{self._extension}"
            utterances.append(Utterance(self._tag_format % fields, 0, file, Span(), text))
        lengths = [len(one.text or "") for one in utterances]
        data = self._whole_files(store, utterances)
        return SpeechRows(utterances, lengths, data, self._outputs, store.path(root))

    def _transcriptions(
        self, store: Folder | Archive, name: str
    ) -> Iterator[tuple[tuple[int, ...], str]]:
        for number, line in enumerate(map(str.strip, store.read_text(name).split("\n")), 1):
            if match := _TRANSCRIPTION.fullmatch(line):
                *numbers, text = match.groups("")
                yield tuple(map(int, numbers)), self._clean(text) if self._clean else text
            elif line:
                problem = f"expected 'SPEAKER-CHAPTER-NUMBER TEXT', found {line!r:.100}."
                raise DataError(problem, file=store.path(name), line=number)


class _Rule(NamedTuple):
    first: int
    last: float
    subdirs: list[str] | None
    new_filter: EpochWiseFilter | None
    max_mean_len: float | None


class Curriculum:
    """The option `epoch_wise_filter`, which can choose parts and has an older rule for lengths.

    `parts` holds each sequence's position in `subdirs`.
    """

    def __init__(
        self,
        ranges: Mapping[Any, Mapping[str, Any]] | None,
        subdirs: Sequence[str],
        parts: Indices,
        *,
        dataset: str,
    ) -> None:
        self._subdirs, self._parts, self._dataset = subdirs, parts, dataset
        self._who = f"Dataset {dataset!r}: epoch_wise_filter"
        ranges = {} if ranges is None else ranges
        entries = ranges.values() if isinstance(ranges, Mapping) else [None]
        if not all(isinstance(entry, Mapping) for entry in entries):
            raise self._refusal(f"a dict from a range of epochs to a dict; found {ranges!r}")
        rules = [self._rule(epochs, options) for epochs, options in ranges.items()]
        self._rules = sorted(rules, key=lambda rule: rule[:2])

    def apply(self, rows: Selected, epoch: int) -> Selected:
        for rule in self._rules:
            if not rule.first <= epoch <= rule.last or not len(rows):
                continue
            if rule.subdirs is not None:
                rows = self._within(rule.subdirs, rows, epoch)
            if rule.new_filter:
                rows = rule.new_filter.apply(rows, epoch)
            elif rule.max_mean_len:
                rows = _shortest(rows, rule.max_mean_len)
        return rows

    def __repr__(self) -> str:
        return repr([tuple(rule) for rule in self._rules])

    def _rule(self, epochs: Any, options: Mapping[str, Any]) -> _Rule:
        rest = dict(options)
        subdirs, is_new = rest.pop("subdirs", None), rest.pop("use_new_filter", False)
        # This checks the other options, whichever rule is used.
        new_filter = EpochWiseFilter({epochs: rest}, dataset=self._dataset)
        if not isinstance(subdirs, list | tuple | None):
            raise self._refusal(f"a list as subdirs; found {subdirs!r}")
        return _Rule(
            *epoch_range(epochs, self._who),
            subdirs=None if subdirs is None else list(subdirs),
            new_filter=new_filter if is_new else None,
            max_mean_len=rest.get("max_mean_len"),
        )

    def _refusal(self, need: str) -> ToolkitValueError:
        return ToolkitValueError(f"{self._who} needs {need}.")

    def _within(self, names: list[str], rows: Selected, epoch: int) -> Selected:
        wanted = np.array([subdir in names for subdir in self._subdirs])
        kept = np.flatnonzero(wanted[self._parts[rows.indices]])
        if not len(kept):
            raise DataError(
                f"epoch_wise_filter leaves nothing of epoch {epoch}. The dataset has the parts "
                f"{list(self._subdirs)}; subdirs lists {names}.",
                dataset=self._dataset,
            )
        return rows.keep(kept)


def _shortest(rows: Selected, limit: float) -> Selected:
    """The older rule: sort by length, then halve until the mean is within the limit."""
    lengths = rows.sort_lengths()
    ascending = np.lexsort((rows.indices, lengths))
    count = len(rows) // 2 + 1
    while count > 1 and lengths[ascending[:count]].mean() > limit:
        count = (count + 1) // 2
    return rows.keep(ascending[:count])
