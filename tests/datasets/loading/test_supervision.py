"""The contract between loaders and runs, which is private to the toolkit."""

import itertools

import pytest

from toolkit.datasets import Loader
from toolkit.datasets._loading._supervision import Place, supervised_by


class Recorder:
    def __init__(self):
        self.events, self.places, self.replacement = [], [], None

    def adopt(self, loader):
        self.adopted = loader

    def substitute(self, loader):
        return self.replacement

    def peek(self, loader, place):
        self.events.append(("peek", place.batch))
        return loader._fetch(place)

    def moved(self, loader, place, stage, tags):
        self.events.append((stage, place.batch, *tags()))
        if stage == "in use":
            self.places.append(place)


@pytest.fixture
def recorder():
    with supervised_by(recorder := Recorder()):
        yield recorder


@pytest.mark.parametrize("num_workers", [0, 2])
def test_every_stage_is_reported(ramps, recorder, num_workers):
    loader = Loader(ramps([1, 1]), batch_size=1, num_workers=num_workers, start_method="fork")
    next(iter(loader))
    loader.peek()
    list(loader)
    assert recorder.adopted is loader
    assert recorder.events == [
        *((stage, 0, "seq-0") for stage in ("fetching", "in use", "abandoned")),
        ("peek", 1),
        *((stage, 1, "seq-1") for stage in ("fetching", "in use", "finished")),
    ]


def test_a_substitute_is_all_that_an_iteration_does(ramps, recorder):
    loader = Loader(ramps([1] * 3), batch_size=1, rank=0, world_size=2, num_workers=2)
    state, recorder.replacement = loader.state_dict(), iter(["a batch"])
    assert list(iter(loader)) == ["a batch"]
    assert (recorder.events, loader.state_dict()) == ([], state)


def test_any_loader_fetches_any_place(ramps, contents, recorder):
    data = ramps(range(1, 20), seq_ordering="random")
    first = Loader(data, max_frames=40, rank=0, world_size=2)
    next(iter(first))
    second = Loader(data, max_frames=40, rank=2, world_size=3)
    second.load_state_dict(first.state_dict())
    recorder.places.clear()
    batches = [*second, *second]
    other = Loader(data, max_frames=40)
    assert contents(map(other._fetch, recorder.places)) == contents(batches)
    data.reads.clear()
    assert [other._tags_at(place) for place in recorder.places] == [b.tags for b in batches]
    place, batch = max(zip(recorder.places, batches, strict=True), key=lambda p: len(p[1].tags))
    assert other._fetch(place, rows=[1]).tags == batch.tags[1:2]
    assert data.reads == [batch["id"][1]]
    assert other.state_dict()["step"] == 0


def test_the_last_places_reach_back_over_epochs(ramps, recorder):
    loader = Loader(ramps(range(1, 9), seq_ordering="random"), max_frames=16, rank=1, world_size=2)
    list(itertools.chain(loader, loader, loader))
    for count in (1, 4, 99):
        assert loader._places_up_to(recorder.places[-2], count) == recorder.places[:-1][-count:]
    fixed = Loader(ramps([1] * 3), batch_size=1, fixed_epoch=2)
    assert fixed._places_up_to(Place(2, 0, 0, 1), 5) == [Place(2, 0, 0, 1)]
