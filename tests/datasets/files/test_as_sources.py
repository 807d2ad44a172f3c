"""Tables, token files and shards work wherever any dataset does."""

import json
import pickle

import numpy as np
import pytest

from toolkit import datasets
from toolkit.datasets import ConcatDataset, Loader, MetaDataset, PostprocessingDataset

pa = pytest.importorskip("pyarrow")
pq = pytest.importorskip("pyarrow.parquet")

DOCUMENTS = [[number + 1] * (1 + number * 7 % 5) for number in range(24)]
KINDS = {
    "parquet": "TableDataset",
    "jsonl": "TableDataset",
    "bin": "TokenDataset",
    "tar": "TarDataset",
}


@pytest.fixture(params=KINDS)
def described(request, tmp_path, megatron, shard):
    """The same documents in two files of each kind, under the key "data"."""
    for part, documents in enumerate([DOCUMENTS[:10], DOCUMENTS[10:]]):
        path = tmp_path / f"{part}.{request.param}"
        match request.param:
            case "parquet":
                pq.write_table(pa.table({"data": documents}), path)
            case "jsonl":
                path.write_text("".join(json.dumps({"data": one}) + "\n" for one in documents))
            case "bin":
                megatron(path, [[one] for one in documents])
            case "tar":
                shard(path, {f"doc{one[0]}.npy": np.array(one) for one in documents})
    keys = {"keys": {"data": "npy"}} if request.param == "tar" else {}
    return {"class": KINDS[request.param], "files": str(tmp_path / f"*.{request.param}"), **keys}


def documents_in(batches):
    pairs = ((batch["data"], batch.lengths["data"]) for batch in batches)
    return [row[:size].tolist() for pair in pairs for row, size in zip(*pair, strict=True)]


def test_an_epoch_resumes_on_other_ranks_with_workers(described):
    described["seq_ordering"] = "laplace:3"
    alone = Loader(described, max_frames=12)
    batches = iter(alone)
    seen = documents_in([next(batches), next(batches)])
    for rank in range(2):
        loader = Loader(described, max_frames=12, rank=rank, world_size=2, num_workers=rank)
        loader.load_state_dict(alone.state_dict())
        seen += documents_in(loader)
    assert sorted(seen) == DOCUMENTS


def test_packed_rows_hold_every_document(described):
    found = []
    for batch in Loader(described, pack=8, batch_size=2):
        for row, segments in zip(batch["data"], batch.segments("data"), strict=True):
            found += [row[segments == number + 1].tolist() for number in range(segments.max())]
    assert sorted(found) == DOCUMENTS


def test_wrappers_take_them(described):
    negated = PostprocessingDataset(described, map_seq=lambda seq: {"data": -seq["data"]})
    both = documents_in(Loader(ConcatDataset([described, negated]), batch_size=5))
    assert both == DOCUMENTS + [[-token for token in one] for one in DOCUMENTS]
    joined = MetaDataset({"a": described, "b": negated}, {"x": ("a", "data"), "y": ("b", "data")})
    assert all((seq["x"] == -seq["y"]).all() for seq in joined.epoch(1))


def test_toolkit_data_knows_them_and_tells_where_a_sequence_lies(described, cli):
    tag = getattr(datasets, described.pop("class"))(**described).tags[12]
    done = cli("data", "show", described["files"].replace("*", "1"), "--tag", tag)
    assert done.returncode == 0, done.stderr
    assert ("line 3" if "jsonl" in tag else "row 2") in done.stdout


def test_a_tag_is_the_same_whichever_files_an_epoch_opens(tmp_path):
    paths = [tmp_path / folder / "0.jsonl" for folder in ("2023", "2024")]
    for path in paths:
        path.parent.mkdir()
        path.write_text('{"data": [1]}')
    dealt = datasets.DistributeFilesDataset(paths, datasets.TableDataset, partition_epoch=2)
    tags = [seq.tag for epoch in (1, 2) for seq in pickle.loads(pickle.dumps(dealt)).epoch(epoch)]
    assert tags == datasets.TableDataset(paths).tags == ["2023/0.jsonl:0", "2024/0.jsonl:0"]
