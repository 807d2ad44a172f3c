"""The one way from a source to bytes, whether they lie in a local file or at a URL."""

from toolkit.datasets._bytes._ahead import fetch_ahead
from toolkit.datasets._bytes._cache import CacheEntry, is_full_disk
from toolkit.datasets._bytes._content import (
    GZIP_MAGIC,
    decode,
    open_file,
    open_unzipped,
    parse_literal,
    read_bytes,
    read_lines,
    read_literal,
    read_numbered_lines,
    read_plain_pickle,
    read_tag_list,
    read_text,
)
from toolkit.datasets._bytes._finding import files_under, find_files, is_file, is_folder, pin_files
from toolkit.datasets._bytes._paths import (
    FilePath,
    absolute,
    as_paths,
    beside,
    has_suffix,
    is_url,
    no_such_file,
    shown,
)
from toolkit.datasets._bytes._pinned import PinnedFile

__all__ = [
    "GZIP_MAGIC",
    "CacheEntry",
    "FilePath",
    "PinnedFile",
    "absolute",
    "as_paths",
    "beside",
    "decode",
    "fetch_ahead",
    "files_under",
    "find_files",
    "has_suffix",
    "is_file",
    "is_folder",
    "is_full_disk",
    "is_url",
    "no_such_file",
    "open_file",
    "open_unzipped",
    "parse_literal",
    "pin_files",
    "read_bytes",
    "read_lines",
    "read_literal",
    "read_numbered_lines",
    "read_plain_pickle",
    "read_tag_list",
    "read_text",
    "shown",
]
