"""Which batcher the options ask for."""

from collections.abc import Mapping

from toolkit.datasets._base._spec import Spec
from toolkit.datasets._loading._batchers._batcher import Batcher
from toolkit.datasets._loading._batchers._options import Batching, PadOptions
from toolkit.datasets._loading._batchers._packed import PackingBatcher
from toolkit.datasets._loading._batchers._padded import PaddingBatcher

# By the option that selects each. Without any, sequences are padded.
_BATCHERS: dict[str, type[Batcher]] = {
    "pack": PackingBatcher,
}


def make_batcher(
    batching: Batching, padding: PadOptions, spec: Mapping[str, Spec], dataset: str
) -> Batcher:
    chosen = [kind for option, kind in _BATCHERS.items() if getattr(batching, option)]
    return (chosen[0] if chosen else PaddingBatcher)(batching, padding, spec, dataset)
