import json

import numpy as np
import pytest

from toolkit.datasets import AudioDataset, Loader

RAW = {"features": "raw", "peak_normalization": False}


@pytest.fixture
def corpus(tmp_path, sound):
    (tmp_path / "a.wav").write_bytes(sound(np.arange(8000)))
    lines = [
        {"audio_filepath": "a.wav", "offset": n / 10, "duration": 0.1 + n / 100} for n in range(8)
    ]
    (tmp_path / "m.json").write_text("\n".join(map(json.dumps, lines)))
    return lambda audio, **options: AudioDataset(
        tmp_path / "m.json", audio={**RAW, **audio}, targets=None, **options
    )


def shorten(audio, sample_rate, random_state):
    return audio[: -random_state.randint(1, 400)]


def lengths(dataset, epoch):
    return [len(seq["data"]) for seq in dataset.epoch(epoch)]


def test_draws_change_with_epoch_seed_and_repetition_but_not_with_shards(corpus):
    audio = {"pre_process": shorten}
    first = lengths(corpus(audio), 1)
    assert first == lengths(corpus(audio), 1) != lengths(corpus(audio), 2)
    assert first != lengths(corpus(audio, random_seed_offset=1), 1)
    assert lengths(corpus(audio, _num_shards=2, _shard_index=1), 1) == first[4:]
    twice = lengths(corpus(audio, repeat_epoch=2), 1)
    assert twice[:8] == first != twice[8:]
    fixed = corpus(audio, fixed_random_seed=3)
    assert lengths(fixed, 1) == lengths(fixed, 2)


def test_a_resume_in_workers_gets_the_same_draws(corpus):
    dataset = corpus({"pre_process": shorten}, seq_ordering="random")
    loader, resumed = (Loader(dataset, max_frames=3000, num_workers=count) for count in (0, 2))
    batches = iter(loader)
    next(batches)
    resumed.load_state_dict(loader.state_dict())
    assert [x["data"].tolist() for x in resumed] == [x["data"].tolist() for x in batches] != []


def test_a_frame_budget_decodes_each_sequence_once(corpus):
    calls = []
    dataset = corpus({"pre_process": lambda **given: calls.append(1) or shorten(**given)})
    calls.clear()
    assert sum(len(batch.tags) for batch in Loader(dataset, max_frames=3000)) == len(calls) == 8


def test_a_function_that_draws_only_now_and_then_is_never_silently_frozen(corpus):
    def seldom(audio, sample_rate, random_state):
        return shorten(audio, sample_rate, random_state) if len(audio) == 880 else audio

    with pytest.raises(ValueError, match="draw for every one"):
        lengths(corpus({"pre_process": seldom}), 1)


def test_random_permute_scales_and_zooms_within_its_ranges(corpus):
    ranges = {"rnd_zoom_switch": 1, "rnd_stretch_switch": 0, "rnd_pitch_switch": 0}
    pairs = list(zip(corpus({"random_permute": ranges}).epoch(1), corpus({}), strict=True))
    zooms = {len(new["data"]) / len(old["data"]) for new, old in pairs}
    scales = {new["data"].mean() / old["data"].mean() for new, old in pairs}
    assert len(zooms) == len(scales) == 8
    assert all(0.89 < zoom < 1.11 for zoom in zooms)
    assert all(0.79 < scale < 1.01 for scale in scales)
