"""A dataset over another library's dataset."""

from typing import Any

from toolkit.datasets._dataset import Dataset
from toolkit.datasets._items import ItemRows


class MapDataset(Dataset):
    """Anything with `__len__` and `__getitem__`, such as a PyTorch or Hugging Face dataset."""

    def __init__(self, source: Any, **options: Any) -> None:
        super().__init__(**options)
        self._corpus = ItemRows(source)
