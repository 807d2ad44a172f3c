import sys

import pytest

from toolkit.datasets import MapDataset, to_returnn
from toolkit.registry import DATASETS


def test_what_needs_returnn_says_so_where_it_is_missing(monkeypatch):
    monkeypatch.setitem(sys.modules, "returnn", None)
    with pytest.raises(ImportError, match=r"TimitDataset, which only RETURNN has.*install returnn"):
        DATASETS.build({"class": "TimitDataset", "timit_dir": "timit"})
    with pytest.raises(ImportError, match="install returnn"):
        to_returnn(MapDataset([{"data": [1]}]))
