"""The dataset of WebDataset shards."""

from collections.abc import Iterable, Mapping, Sequence
from typing import Any

from toolkit._errors import ToolkitTypeError
from toolkit.datasets._base._errors import MissingFileError
from toolkit.datasets._bytes import FilePath, fetch_ahead, find_files, is_folder, pin_files
from toolkit.datasets._dataset import Dataset
from toolkit.datasets._tar._index import Shard
from toolkit.datasets._tar._rows import TarRows

_SUFFIXES = (".tar", ".tar.gz", ".tgz", ".tar.bz2", ".tar.xz")


class TarDataset(Dataset):
    """WebDataset shards. A member's suffix is its key, and the rest of its name is the tag.

    It decodes npy, cls, txt, json, images and audio. Anything else, a pickle too, stays bytes.
    Each shard is indexed once, into the cache, and then read at random.

    Args:
        files: Paths, URLs, folders or patterns, also such as "train-{000..127}.tar".
        keys: The suffixes to read, by default all. Or each key's name, with one suffix or with
            several of which a sample has one, as in {"image": ["jpg", "png"], "label": "cls"}.
        raw: Suffixes to leave as bytes.
    """

    files: tuple[str, ...]

    def __init__(
        self,
        files: FilePath | Iterable[FilePath],
        *,
        keys: Sequence[str] | Mapping[str, str | Sequence[str]] | None = None,
        raw: Sequence[str] = (),
        **options: Any,
    ) -> None:
        super().__init__(**options)
        chosen, wanted = None, None
        if keys is not None:
            if not isinstance(keys, Mapping) or not keys:
                keys = {suffix: suffix for suffix in self._suffixes(keys, "keys")}
            chosen = {key: self._suffixes(names, "keys") for key, names in keys.items()}
            wanted = sorted({name for names in chosen.values() for name in names})
        undecoded = sorted(self._suffixes(raw, "raw")) if raw else []
        paths = find_files(files, "files", dataset=self.name, suffixes=_SUFFIXES)
        pinned = pin_files(paths, dataset=self.name)
        self.files = tuple(file.name for file in pinned)
        fetch_ahead(pinned)
        shards = [Shard(file, wanted, undecoded) for file in pinned]
        for shard in shards:
            shard.index_unless_busy()
        self._corpus = TarRows(shards, chosen, undecoded, dataset=self.name)

    @classmethod
    def _options_for_files(cls, paths: list[str]) -> dict[str, Any] | None:
        try:
            find_files(paths[0], "files", dataset=cls.__name__, suffixes=_SUFFIXES)
        except MissingFileError:
            if is_folder(paths[0]):
                return None
        return {"files": paths}

    def _suffixes(self, given: object, option: str) -> list[str]:
        names = [given] if isinstance(given, str) else given
        if isinstance(names, Sequence) and names and all(isinstance(one, str) for one in names):
            return [name.lower().lstrip(".") for name in names]
        raise ToolkitTypeError(
            f"Dataset {self.name!r}: expected suffixes such as 'jpg' in `{option}`, "
            f"found {given!r:.200}."
        )
