"""What the toolkit's other packages may use of `datasets`, beside its public names."""

from toolkit.datasets._base._errors import note_tag, tag_being_read
from toolkit.datasets._base._progress import progress
from toolkit.datasets._base._run_seed import RunSeed, set_run_seed
from toolkit.datasets._base._spec import Indices, as_python_value
from toolkit.datasets._bytes._cache import cache_root, clear_cache, list_entries
from toolkit.datasets._bytes._media import shared_palette, upright
from toolkit.datasets._core._checks import infer_spec
from toolkit.datasets._core._rows import (
    Fingerprint,
    Location,
    Padded,
    Rows,
    count_of,
    iterate,
    sort_key,
    tags_fingerprint,
)
from toolkit.datasets._core._views import Selected
from toolkit.datasets._dataset import as_dataset
from toolkit.datasets._inspection import (
    Findings,
    KeyStats,
    Problem,
    Selection,
    dataset_options,
    find_problems,
    is_hdf_name,
    is_run_folder,
    measure_features,
    write_hdf,
)
from toolkit.datasets._items import ItemRows
from toolkit.datasets._loading._batches import (
    IGNORED,
    LOSS_MASKS,
    Documents,
    documents_of,
    is_in_older_run,
    is_packed,
    without_keys,
)
from toolkit.datasets._loading._content import (
    Digests,
    Sample,
    accepts_changes,
    as_sample,
    differing_rows,
    digests,
    has_unlike_rows,
    is_in_same_order,
    is_stored,
    leaves_of,
    require_same,
    sample_size,
    spread_over,
    stored_columns,
    take_sample,
)
from toolkit.datasets._loading._handle import NO_MORE, LoaderHandle
from toolkit.datasets._loading._loader import handle_of, join_ranks, length_may_change
from toolkit.datasets._loading._ranks import rank_from_environment
from toolkit.datasets._loading._source import (
    BatchAddress,
    BatchSource,
    EpochReading,
    Fetched,
    Position,
    Purpose,
    SequenceAddress,
    Share,
)
from toolkit.datasets._loading._streams import Lookback
from toolkit.datasets._loading._supervisor import (
    Stage,
    is_asked_for_one_batch,
    outer_frames,
    supervised_by,
)
from toolkit.datasets._loading._workers import outlast
from toolkit.datasets._memory import pick_keys
from toolkit.datasets._order import Inherited, Order
from toolkit.datasets._overlap import Contents, Overlap, Role, compare
from toolkit.datasets._show._info import (
    Info,
    Lengths,
    LoaderInfo,
    describe_dataset,
    describe_loader,
)
from toolkit.datasets._show._rendering import Section, Shown, as_page, as_text
from toolkit.datasets._show._sequences import Names, Viewer
from toolkit.datasets._stream_source import Items, StreamSource
from toolkit.datasets._tables._arrow import kind_of
from toolkit.datasets._tables._rows import Choice, TableRows
from toolkit.datasets._wrappers._split import forget_splits, note_trained_on, training_splits
