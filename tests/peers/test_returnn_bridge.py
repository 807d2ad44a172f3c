"""RASR's data beside RETURNN's reading of it, RETURNN's own datasets, and its training on ours."""

import copy
import json
import pickle
import struct
import subprocess
import sys
from pathlib import Path

import numpy as np
import pytest
from returnn.datasets import init_dataset
from returnn.datasets.basic import _dataset_classes, get_dataset_class
from returnn.datasets.generating import Task12AXDataset
from returnn.sprint.cache import FileArchive

from toolkit.datasets import DataError, Loader, MapDataset, PostprocessingDataset, to_returnn
from toolkit.registry import DATASETS

STAND_IN = Path(__file__).parents[1] / "datasets" / "sprint" / "rasr_stand_in.py"
COPY_TASK = {"class": "CopyTaskDataset", "nsymbols": 5, "minlen": 2, "maxlen": 9, "num_seqs": 7}


def plain(seqs):
    return [(seq.tag, {k: (v.dtype.name, v.tolist()) for k, v in seq.items()}) for seq in seqs]


def read_by_returnn(dataset, epoch, keys, **order):
    dataset.init_seq_order(epoch=epoch, **order)
    seqs = []
    while dataset.is_less_than_num_seqs(index := len(seqs)):
        dataset.load_seqs(index, index + 1)
        arrays = {key: dataset.get_data(index, key) for key in keys}
        seqs.append(
            (dataset.get_tag(index), {k: (v.dtype.name, v.tolist()) for k, v in arrays.items()})
        )
    return seqs


def assert_same(options, epochs=(1, 2)):
    ours, theirs = DATASETS.build(options), init_dataset(copy.deepcopy(options))
    for epoch in epochs:
        assert plain(ours.epoch(epoch)) == read_by_returnn(theirs, epoch, ours.spec) != []
    theirs.finish_epoch()
    return ours


def test_extern_sprint_dataset(monkeypatch):
    # RETURNN's pipe uses a mode of this function that NumPy 2 has dropped.
    monkeypatch.setattr(np, "fromstring", lambda data, dtype: np.frombuffer(data, dtype).copy())
    options = {
        "class": "ExternSprintDataset",
        "sprintTrainerExecPath": [sys.executable, str(STAND_IN)],
        "sprintConfigStr": "--*.call=control --*.reduce=2",
        "partitionEpoch": 2,
        "input_stddev": 3.0,
        "window": 3,
        "reduce_target_factor": 2,
        "str_add_final_zero": True,
        "target_maps": {"speaker_name": {"a": 0, "b": 1}},
        "orth_vocab": {"vocab_file": None, "labels": ["UNK", "é"]},
    }
    assert len(assert_same(options, epochs=[4]).spec) == 6


@pytest.mark.parametrize("labels", ["state_tying_file", "phoneme_file"])
def test_sprint_alignments(tmp_path, labels):
    allophones = ["si{#+#}@i@f", "a{#+b}@i", "b{a+#}@f"]
    tying = [
        f"{name}.{state} {3 * n + state}" for n, name in enumerate(allophones) for state in range(3)
    ]
    labeling = {"silence_phone": "si"}
    lines = {"state_tying_file": tying, "phoneme_file": ["b", "si", "a"]}[labels]
    for option, content in {"allophone_file": ["# three", *allophones], labels: lines}.items():
        (tmp_path / option).write_text("\n".join(content))
        labeling[option] = str(tmp_path / option)
    features = FileArchive(str(tmp_path / "features"), must_exists=False)
    archive, table, rng = b"SP_ARC1\0\1", b"", np.random.default_rng(0)
    for name in "abcde":
        ids = rng.integers(3, size=4) + (rng.integers(3, size=4) << 26)
        run = int(rng.integers(1, 120))
        entry = struct.pack("<I14s4x8sI", 14, b"flow-alignment", b"ALIGNRLE", run + 3)
        entry += struct.pack("<bIb3I", -run, ids[0], 3, *ids[1:])
        archive += struct.pack("<II1s", 0xAA55AA55, 1, name.encode())
        table += struct.pack("<I1sQII", 1, name.encode(), len(archive), len(entry), 0)
        archive += struct.pack("<III", len(entry), 0, 0) + entry + struct.pack("<I", 0x55AA55AA)
        features.add_feature_cache(name, rng.normal(size=(run + 3, 2)), [(0, 1)] * (run + 3))
    features.finalize()
    features.f.close()
    ending = struct.pack("<I", 5) + table + struct.pack("<QQ", 0, len(archive))
    (tmp_path / "alignment").write_bytes(archive + ending)
    data = {
        "data": {"filename": str(tmp_path / "features")},
        "classes": {"filename": str(tmp_path / "alignment"), "allophone_labeling": labeling},
    }
    assert_same({"class": "SprintCacheDataset", "data": data, "seq_ordering": "random"})


def test_every_class_of_returnns_has_a_name_here():
    get_dataset_class("HDFDataset")
    bases = {"Dataset", "CachedDataset2", "GeneratingDataset", "SprintDatasetBase", "StereoDataset"}
    assert set(_dataset_classes) - set(DATASETS) <= bases


def test_a_class_that_only_returnn_has_is_read_through_it():
    dataset = assert_same({**COPY_TASK, "random_seed_offset": 3})
    assert dataset.spec["classes"].num_classes == 5
    assert plain(pickle.loads(pickle.dumps(dataset)).epoch(2)) == plain(dataset.epoch(2))
    assert len(Loader(dataset, batch_size=2)) == 4


def test_two_iterators_over_one_of_returnns_datasets_do_not_disturb_each_other():
    dataset = DATASETS.build(COPY_TASK)
    first, second = zip(*zip(dataset.epoch(1), dataset.epoch(2), strict=True), strict=True)
    assert (plain(first), plain(second)) == (plain(dataset.epoch(1)), plain(dataset.epoch(2)))
    assert plain(first) != plain(second)


def test_returnns_objects_go_into_wrappers_and_loaders_with_workers():
    theirs = Task12AXDataset(num_seqs=6)
    expected = [seq["classes"][1] for _, seq in read_by_returnn(theirs, 1, ["classes"])]
    wrapped = PostprocessingDataset(theirs, map_seq=lambda seq: seq)
    for loader in (Loader(theirs, batch_size=1), Loader(wrapped, batch_size=1, num_workers=2)):
        assert [batch["classes"][0].tolist() for batch in loader] == expected


def test_returnn_can_shard_one_of_ours_and_ask_it_for_tags():
    ours = MapDataset([{"data": [n], "text": f"é{n}"} for n in range(5)], seq_ordering="reverse")
    shard = init_dataset({**to_returnn(ours), "_num_shards": 2, "_shard_index": 1})
    assert [tag for tag, _ in read_by_returnn(shard, 1, [])] == ["seq-3", "seq-1"]
    ((_, arrays),) = read_by_returnn(
        init_dataset(to_returnn(ours)), 1, ["text"], seq_list=["seq-2"]
    )
    assert arrays["text"][1] == "é2"


TRAINING = """#!rnn.py
import json, torch
import returnn.frontend as rf
from toolkit.datasets import to_returnn

task = {"class": "Task12AXDataset", "num_seqs": 40, "seq_ordering": "random"}
train, dev = to_returnn(task), to_returnn({**task, "num_seqs": 4, "fixed_random_seed": 1})
backend, task, device, model, num_epochs = "torch", "train", "cpu", "./model", 2
extern_data = {"data": {"dim": 9}, "classes": {"dim": 2, "sparse": True}}
batch_size, max_seqs, learning_rate, optimizer = 10_000, 4, 0.1, {"class": "adam"}
torch_dataloader_opts, learning_rate_file = {"num_workers": 0}, "scores"

def get_model(**_):
    return torch.nn.Linear(9, 2)

def train_step(*, model, extern_data, **_):
    scores = model(extern_data["data"].raw_tensor).transpose(1, 2)
    loss = torch.nn.functional.cross_entropy(scores, extern_data["classes"].raw_tensor.long())
    rf.get_run_ctx().mark_as_loss(loss, "ce")
    if rf.get_run_ctx().train_flag:
        with open("seen", "a") as file:
            print(json.dumps([extern_data["seq_tag"].raw_tensor.tolist(), loss.item()]), file=file)
"""


def test_returnn_trains_for_two_epochs_on_one_of_ours(tmp_path):
    (tmp_path / "train.config").write_text(TRAINING)
    command = [sys.executable, "-m", "returnn", "train.config"]
    done = subprocess.run(command, cwd=tmp_path, capture_output=True, text=True, check=False)
    assert done.returncode == 0, done.stdout[-3000:] + done.stderr[-3000:]
    tags, losses = zip(*map(json.loads, (tmp_path / "seen").read_text().splitlines()), strict=True)
    ours = DATASETS.build({"class": "Task12AXDataset", "num_seqs": 40, "seq_ordering": "random"})
    expected = [seq.tag for epoch in (1, 2) for seq in ours.epoch(epoch)]
    assert [tag for batch in tags for tag in batch] == expected
    assert losses[-1] < losses[0]
    assert (tmp_path / "model.002.pt").exists()


def test_an_option_that_only_returnns_engine_acts_on_is_refused():
    with pytest.raises(TypeError, match="context_window"):
        DATASETS.build({**COPY_TASK, "context_window": 3})


def test_a_structure_does_not_reach_returnn_as_its_text():
    dataset = init_dataset(to_returnn(MapDataset([{"data": [1], "meta": {"a": 1}}])))
    dataset.init_seq_order(epoch=1)
    with pytest.raises(DataError, match=r"'meta'.*found a dict"):
        dataset.load_seqs(0, 1)
