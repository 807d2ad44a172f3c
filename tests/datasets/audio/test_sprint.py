import gzip
import pickle
import struct
import zlib

import numpy as np
import pytest

from toolkit import ToolkitError
from toolkit.datasets import DataError, SprintCacheDataset


def frames(count, dim=2):
    return np.arange(count * dim, dtype=np.float32).reshape(count, dim) + count


def string(text):
    return struct.pack("<I", len(text)) + text.encode()


@pytest.fixture
def cache(tmp_path):
    def cache(name, matrices, compress=None, with_table=True):
        content, table = b"SP_ARC1\0" + bytes([with_table]), []
        for tag, matrix in matrices.items():
            rows = [struct.pack(f"<I{len(row)}f2d", len(row), *row, 0, 1) for row in matrix]
            features = string("vector-f32") + struct.pack("<I", len(rows)) + b"".join(rows)
            for entry, data in ((tag, features), (f"{tag}.attribs", b"<flow-attributes/>")):
                stored = compress(data) if compress else data
                sizes = struct.pack("<II", len(data), len(stored) if compress else 0)
                content += b"\x55\xaa\x55\xaa" + string(entry)
                table.append(string(entry) + struct.pack("<Q", len(content)) + sizes)
                content += sizes + bytes(4) + stored + b"\xaa\x55\xaa\x55"
        ending = (
            struct.pack("<I", len(table)) + b"".join(table) + struct.pack("<QQ", 0, len(content))
        )
        (tmp_path / name).write_bytes(content + ending * with_table)
        return {"filename": tmp_path / name}

    return cache


@pytest.mark.parametrize("with_table", [True, False])
@pytest.mark.parametrize("compress", [None, zlib.compress, gzip.compress])
def test_features_are_read_with_or_without_compression_and_table(cache, compress, with_table):
    matrices = {"c/empty": frames(0), "c/long": frames(3), "c/short": frames(1)}
    dataset = SprintCacheDataset({"data": cache("f.cache", matrices, compress, with_table)})
    dataset = pickle.loads(pickle.dumps(dataset))
    assert (dataset.tags, dataset.lengths("data").tolist()) == (list(matrices), [0, 3, 1])
    for seq in dataset:
        assert np.array_equal(seq["data"], matrices[seq.tag])
        assert seq["data"].flags.writeable


def test_a_bundle_can_be_sorted_and_other_keys_join_by_tag(cache, tmp_path):
    cache("1.cache", {"a": frames(3)})
    cache("2.cache", {"b": frames(2)})
    (tmp_path / "f.bundle").write_bytes(f"\ufeff1.cache\r\n\r\n{tmp_path}/2.cache".encode())
    pitch = cache("pitch.cache", {"b": frames(5, 1), "a": frames(4, 1)})
    data = {"data": {"filename": tmp_path / "f.bundle"}, "pitch": pitch}
    seqs = SprintCacheDataset(data, seq_ordering="sorted").epoch(1)
    found = [(seq.tag, seq["data"].shape, seq["pitch"].shape) for seq in seqs]
    assert found == [("b", (2, 2), (5, 1)), ("a", (3, 2), (4, 1))]


def test_keys_must_have_the_same_tags(cache):
    one, two = cache("one", {"a": frames(1)}), cache("two", {"a": frames(1), "b": frames(1)})
    for data in ({"data": one, "other": two}, {"data": two, "other": one}):
        with pytest.raises(DataError, match=r"one', sequence 'b'.*every tag of .*two"):
            SprintCacheDataset(data)


def test_a_frame_of_another_size_names_the_sequence(cache):
    dataset = SprintCacheDataset({"data": cache("f.cache", {"a": frames(1), "b": frames(1, 3)})})
    with pytest.raises(DataError, match=r"f\.cache', sequence 'b'.*expected 2 features.*found 3"):
        dataset[1]


@pytest.mark.parametrize("with_table", [True, False])
def test_a_truncated_cache_is_a_data_error_wherever_it_was_cut(cache, with_table):
    data = {"data": cache("f.cache", {"a": frames(2)}, with_table=with_table)}
    content = data["data"]["filename"].read_bytes()
    for size in range(len(content) if with_table else 90):
        data["data"]["filename"].write_bytes(content[:size])
        with pytest.raises(DataError, match=r"f\.cache"):
            SprintCacheDataset(data)


def test_a_table_that_disagrees_with_an_entry_is_an_error(cache):
    data = {"data": cache("f.cache", {"a": frames(1)})}
    before, _, after = data["data"]["filename"].read_bytes().rpartition(struct.pack("<I", 46))
    data["data"]["filename"].write_bytes(before + struct.pack("<I", 74) + after)
    with pytest.raises(DataError, match=r"'a'.*promises 74 bytes, but the entry has 46"):
        SprintCacheDataset(data)


def test_alignments_are_refused_by_name(cache):
    features = cache("f.cache", {"a": frames(1)})
    with pytest.raises(ToolkitError, match="'align' and allophone_labeling are not supported"):
        SprintCacheDataset({"data": features, "classes": features})
