"""The judge, on made-up programs whose causes are known. No process is started."""

import made_up_programs
import pytest

SEEDS = range(8)


@pytest.mark.parametrize("cause", made_up_programs.CAUSES)
def test_no_verdict_is_wrong_and_most_are_decided(cause):
    results = {seed: made_up_programs.judged(cause, seed) for seed in SEEDS}
    assert {seed: verdict for seed, (result, verdict) in results.items() if result == "wrong"} == {}
    if cause == "flipped bit":  # It looks just like data that was mended since the run.
        assert all("hardware" in verdict.words for _, verdict in results.values())
    else:
        assert sum(result == "right" for result, _ in results.values()) >= len(SEEDS) / 4


@pytest.mark.parametrize(
    ("cause", "seed"),
    [
        ("long sequence", 81),
        *(("sequence under noise", seed) for seed in (66, 88, 254, 1049)),
        *(("random draw", seed) for seed in (90, 1014, 5235)),
        ("batch that lacks a pair", 1044),
        ("race", 1069),
        ("pair across batches", 2061),
        ("state that adds up", 2039),
    ],
)
def test_a_second_outlier_or_a_run_of_luck_does_not_mislead(cause, seed):
    assert made_up_programs.judged(cause, seed)[0] != "wrong"
