"""Made-up programs with known causes, and a lab that runs them in this process.

The lab uses the real editing of batches and the real horizon. Run as a script, this judges as many
programs as its argument says, and prints how many verdicts were right, undecided and wrong.
"""

import collections
import copy
import functools
import math
import random
import sys
from types import SimpleNamespace

from toolkit.datasets._api import BatchAddress
from toolkit.replay import _experiment as ex
from toolkit.replay._inquiry import Inquiry
from toolkit.replay._oracles import OUT_OF_MEMORY, NotFinite, Oracle, Spikes, Symptom
from toolkit.replay._routes import Case
from toolkit.replay._trial._editing import Editor, batches_before
from toolkit.replay._trial._horizon import HorizonCheck
from toolkit.runs._api import LoaderPosition, RankPosition

CRASH = ("ValueError", "train.py", "train", "step(batch)")


class Fails(Exception):
    pass


class Data:
    """A loader's handle, as far as a trial uses it."""

    resumes = True

    def __init__(self, rng):
        self.size, self.rows = rng.randrange(64, 160), rng.choice([2, 4, 4, 8, 8, 16])
        self.epochs, self.seed = rng.choice([1, 1, 2, 4]), rng.choice([None, rng.random()])
        spread = rng.choice([0, 6])
        self.length = [8 + rng.randint(0, spread) for _ in range(self.size)]
        self.order = functools.cache(self._order)

    def _order(self, epoch):
        order = list(range(self.size))
        if self.seed is not None:
            random.Random(f"{self.seed} {epoch}").shuffle(order)
        return order

    def ids(self, address):
        return self.order(address.epoch)[address.batch * self.rows :][: self.rows]

    def data_since(self, address):
        return 1

    def count(self, address=None):
        return math.ceil(self.size / self.rows)

    def tags(self, address):
        return [str(one) for one in self.ids(address)]

    def lengths(self, address):
        return [(self.length[one],) for one in self.ids(address)]

    def find(self, tag, address):
        return [address._replace(batch=self.order(address.epoch).index(int(tag)) // self.rows)]

    def address(self, age):
        return BatchAddress(age // self.count() + 1, age % self.count(), 0, 1)


# A cause makes `step(state, ids, draw, noise)`, which may return a loss. `draw` is the program's
# generator, and `noise` differs in every trial. It also names the guilty, and the true verdicts.

CAUSES = {}


def cause(*kinds):
    def register(function):
        CAUSES[function.__name__.replace("_", " ")] = function, kinds
        return function

    return register


def fail_if(condition, signature=CRASH):
    if condition:
        raise Fails(signature)


@cause("sequences")
def single_sequence(rng, data):
    bad = {rng.randrange(data.size)}
    return (lambda state, ids, *_: fail_if(bad & {*ids})), bad


@cause("sequences")
def many_sequences(rng, data):
    bad = set(rng.sample(range(data.size), rng.randint(2, 8)))
    return (lambda state, ids, *_: fail_if(bad & {*ids})), bad


@cause("sequences")
def sequence_that_spoils_the_weights(rng, data):
    bad, delay = {rng.randrange(data.size)}, rng.choice([0, 1])

    def step(state, ids, *_):
        was, state.is_nan = state.is_nan, state.is_nan or bool(bad & {*ids})
        return math.nan if (was if delay else state.is_nan) else None

    return step, bad


@cause("sequences")
def sequences_together(rng, data):
    data.rows = max(4, data.rows)
    batch = data.ids(data.address(rng.randrange(data.count() - 1)))
    bad = set(rng.sample(batch, rng.randint(2, min(5, data.rows))))
    return (lambda state, ids, *_: fail_if(bad <= {*ids})), bad


@cause("sequences")
def pair_across_batches(rng, data):
    data.rows = 4
    first, gap = rng.randrange(data.count() - 5), rng.randint(1, 3)
    one, other = (rng.choice(data.ids(data.address(first + n))) for n in (0, gap))

    def step(state, ids, *_):
        contents = [one if n == other else n for n in ids]
        remembered, state.memory = state.memory, [*state.memory, contents][-3:]
        fail_if(state.age <= data.count() and any({*contents} & {*old} for old in remembered))

    return step, {one, other}


@cause("sequences")
def long_sequence(rng, data):
    bad = set(rng.sample(range(data.size), rng.randint(1, 2)))
    for one in bad:
        data.length[one] = rng.randint(60, 99)

    def step(state, ids, *_):
        fail_if(len(ids) * max(data.length[n] for n in ids) > 40 * data.rows, OUT_OF_MEMORY)

    return step, bad


@cause("sequences")
def sequence_with_trained_weights(rng, data):
    bad, onset = {rng.randrange(data.size)}, rng.randint(2, 6)
    return (lambda state, ids, *_: fail_if(state.age > onset and bad & {*ids})), bad


@cause("sequences")
def sequence_under_noise(rng, data):
    bad, rate = {rng.randrange(data.size)}, rng.uniform(0.6, 0.9)
    return (lambda state, ids, draw, noise: fail_if(bad & {*ids} and noise() < rate)), bad


@cause("sequences")
def spike_of_a_sequence(rng, data):
    bad = {rng.choice(data.order(1)[data.size // 2 :])}
    return (lambda state, ids, draw, noise: 1 + 0.3 * noise() + 3 * len(bad & {*ids})), bad


@cause("weights")
def spike_of_the_weights(rng, data):
    at = rng.randrange(data.count() // 2, data.count())
    return (lambda state, ids, draw, noise: 1 + 0.3 * noise() + 3 * (state.age == at)), set()


@cause("size")
def too_many_rows(rng, data):
    data.rows = max(4, data.rows)
    return (lambda state, ids, *_: fail_if(len(ids) >= data.rows, OUT_OF_MEMORY)), set()


@cause("size")
def too_many_frames(rng, data):
    data.rows, data.seed = max(4, data.rows), None
    data.length = sorted(rng.randint(100, 200) for _ in range(data.size))
    most = data.rows * rng.randint(130, 190)

    def step(state, ids, *_):
        fail_if(len(ids) * max(data.length[n] for n in ids) > most, OUT_OF_MEMORY)

    return step, set()


@cause("code")
def bug_at_a_step(rng, data):
    at = rng.choice([1, rng.randint(1, data.count() * data.epochs)])
    return (lambda state, *_: fail_if(state.age == at)), set()


@cause("code")
def batch_that_lacks_a_pair(rng, data):
    data.rows = 4
    data.size -= data.size % 4
    label = [rng.randrange(4) for _ in range(data.size)]
    return (lambda state, ids, *_: fail_if(len({label[n] for n in ids}) == len(ids))), set()


@cause("code")
def leak(rng, data):
    most = rng.randint(10, max(10, data.count() * data.epochs)) * data.rows * 8

    def step(state, ids, *_):
        state.unsaved += sum(data.length[n] for n in ids)
        fail_if(state.unsaved > most, OUT_OF_MEMORY)

    return step, set()


@cause("weights", "code")
def state_that_adds_up(rng, data):
    most = rng.uniform(0.4, 0.95) * sum(data.length) * data.epochs

    def step(state, ids, *_):
        state.total += sum(data.length[n] for n in ids)
        fail_if(state.total > most)

    return step, set()


@cause("weights", "code")
def cache_that_fills(rng, data):
    most = rng.randint(data.size // 3, data.size - 1)

    def step(state, ids, *_):
        state.seen = state.seen | {*ids}
        fail_if(len(state.seen) > most)

    return step, set()


def _aging(rng, data, jitter):
    """Healthy sequences, of which the most extreme trips first as the weights grow."""
    data.epochs = rng.choice([4, 8, 12])
    extreme = [min(3.0, abs(rng.gauss(0, 1))) for _ in range(data.size)]
    power = rng.uniform(0.4, 1)
    limit = max(extreme) * (rng.uniform(0.15, 0.9) * data.count() * data.epochs) ** power

    def step(state, ids, draw, noise):
        fail_if(max(extreme[n] for n in ids) * state.age**power * jitter(draw, noise) > limit)

    return step, set()


@cause("weights")
def age(rng, data):
    return _aging(rng, data, lambda draw, noise: 1)


@cause("weights", "chance")
def age_under_noise(rng, data):
    source = rng.randrange(2)
    return _aging(rng, data, lambda *sources: 1 + 0.05 * sources[source]())


@cause("weights")
def divergence(rng, data):
    data.epochs, rate = 4, rng.uniform(1.3, 3)
    push = [rng.uniform(0.9, 1.1) for _ in range(data.size)]

    def step(state, ids, draw, noise):
        state.weight *= rate * sum(push[n] for n in ids) / len(ids)
        return state.weight if state.weight < 1e6 else math.inf

    return step, set()


@cause("chance")
def random_draw(rng, data):
    data.epochs, rate = 4, rng.uniform(0.5, 4) / data.count()
    liability = [rng.uniform(0.3, 1.7) for _ in range(data.size)]
    return (lambda state, ids, draw, noise: fail_if(draw() < rate * liability[ids[0]])), set()


@cause("chance")
def race(rng, data):
    rate = rng.uniform(0.02, 0.3)
    return (lambda state, ids, draw, noise: fail_if(noise() < rate)), set()


@cause()
def flipped_bit(rng, data):
    at = rng.randint(3, data.count() * data.epochs)

    def step(state, *_):
        was, state.is_nan = state.is_nan, state.is_nan or (state.age == at and state.is_the_run)
        return math.nan if was else None

    return step, set()


class Program:
    """One run of a made-up program, and the lab for its trials. `case` is None if it went well."""

    seconds_left = math.inf

    def __init__(self, name, seed):
        rng = self._noise = random.Random(f"{name} {seed}")
        self.data, self._seed = Data(rng), seed
        self.step, guilty = CAUSES[name][0](rng, self.data)
        self.guilty = {str(one) for one in guilty}
        self.is_quick = rng.random() < 0.75
        self._is_spike = name.startswith("spike")
        self._every = rng.choice([None, 5, 12])
        self._log_every = 1 if self._is_spike else rng.choice([1, 1, 3])
        # Such as JAX's keys, which no trial can seed anew.
        self._has_hidden_generator = rng.random() < 0.25
        self.true_verdicts = set(CAUSES[name][1])
        if name == "random draw" and self._has_hidden_generator:
            self.true_verdicts |= {"code", "weights"}  # Such a generator is a part of the state.
        self._states, self._traces, self.trials = {}, {}, 0
        self.oracle = self.case = None
        self._first_run(is_watched=rng.random() < 0.5)

    def _first_run(self, is_watched):
        state, losses, starts = self._new_state(is_the_run=True), {}, []
        for age in range(self.data.count() * self.data.epochs):
            address, before = self.data.address(age), copy.deepcopy(state)
            try:
                loss = self._train(state, self.data.ids(address))
            except Fails as failure:
                self.oracle = Oracle(failure.args[0])
                self._states["failure"] = before
            else:
                if loss is not None:
                    losses[state.step] = loss
                    if not math.isfinite(loss):
                        self.oracle = NotFinite.of("loss")
                    elif self._is_spike and loss > 3:
                        limits = {"first_step": 1, "level": 1.15, "limit": (1.15 + loss) / 2}
                        self.oracle = Spikes(("spike", "loss"), **limits)
            if self.oracle is not None:
                mark = LoaderPosition("train", address, "in use", None)
                self.case = Case(
                    self.oracle,
                    "it failed",
                    RankPosition((mark,), step=state.step),
                    dict.fromkeys([*starts[::-1], None], 1.0),
                    loss="loss",
                    losses=losses,
                    has_saved_state=is_watched and "failure" in self._states,
                )
                return
            if self._every and state.age % self._every == 0:
                starts.append(str(state.age))
                self._states[starts[-1]] = copy.deepcopy(state)

    def _new_state(self, **values):
        start = {"age": 0, "step": 0, "draws": 0, "seed": self._seed, "total": 0, "unsaved": 0}
        model = {"weight": 1.0, "is_nan": False, "memory": [], "seen": frozenset()}
        return SimpleNamespace(**start, **model, **values)

    def _train(self, state, ids, is_logged=None):
        def draw():
            state.draws += 1
            return random.Random(f"{state.seed} {state.draws}").random()

        state.age += 1
        loss = self.step(state, ids, draw, self._noise.random)
        if not (state.age % self._log_every == 0 if is_logged is None else is_logged):
            return None
        state.step += 1
        return 1 / state.age if loss is None else loss

    def run(self, experiment, attempt=0):
        if (experiment, attempt) not in self._traces:
            self.trials += 1
            self._traces[experiment, attempt] = self._trial(experiment)
        return self._traces[experiment, attempt]

    def _trial(self, experiment):
        data, (name, last, from_failure, _) = self.data, experiment.start
        saved = self._states.get("failure" if from_failure else name) or self._new_state()
        state = SimpleNamespace(**{**vars(saved), "unsaved": 0, "is_the_run": False})
        first = state.age
        if last is not None:
            mark = experiment.horizon.position.loaders[0].address
            address = [mark, *batches_before(data, mark)][:last][-1]
            first = (address.epoch - 1) * data.count() + address.batch
        editor, horizon = Editor(experiment, {}), HorizonCheck(experiment, self.oracle)
        skip, reseed = experiment.get(ex.Skip), experiment.get(ex.Reseed)
        skipped = {tag for _, tag in skip.tags} if skip else set()
        trace = ex.Trace(has_loaders=True)
        for number, age in enumerate(range(first, data.count() * data.epochs)):
            address = data.address(age)
            if horizon.is_past_with_batch("train", address, True, state.step):
                break
            batch = ex.Given(number, 0, "train", address, (), state.step, True, data.count())
            sequences, swapped, stretch = editor.revise(batch, data, skipped)
            ids = [one for one in data.ids(address) if str(one) not in skipped]
            if sequences is not None:
                ids = [data.ids(one.batch)[one.number] for one in sequences]
            tags = tuple(map(str, ids))
            trace.given[number, 0] = batch._replace(tags=tags, swapped=swapped, stretch=stretch)
            if reseed and number == reseed.since and not self._has_hidden_generator:
                state.seed = f"again {reseed.seed}"
            try:
                loss = self._train(state, ids, (age + 1) % self._log_every == 0) if ids else None
            except Fails as failure:
                trace.symptom = Symptom(failure.args[0], "it failed", state.step)
            else:
                if loss is not None:
                    trace.losses[state.step] = loss
                    horizon.is_past_with_log(state.step)
                    trace.symptom = self.oracle.check(state.step, {"loss": loss})
            if trace.symptom:
                break
        else:
            trace.has_ended = True
        trace.progress = horizon.progress
        return trace


def failed_program(name, seed):
    """Many made-up programs happen to go well, so the seed is the first of several."""
    programs = (Program(name, f"{seed}.{again}") for again in range(100))
    return next(program for program in programs if program.case is not None)


def judged(name, seed):
    """Return "right", "undecided" or "wrong", and the verdict."""
    program = failed_program(name, seed)
    verdict = Inquiry(program.case, program, len, id, isolate=True).verdict()
    tags = set(verdict.tags)
    if not tags <= program.guilty:
        return "wrong", verdict
    if not verdict.conclusive:
        return "undecided", verdict
    is_whole = tags == program.guilty or name in ("many sequences", "long sequence")
    return "right" if verdict.kind in program.true_verdicts and is_whole else "wrong", verdict


if __name__ == "__main__":
    total = collections.Counter()
    for name in sys.argv[2:] or CAUSES:
        results = {seed: judged(name, seed) for seed in range(int(sys.argv[1]) // len(CAUSES))}
        counts = collections.Counter(result for result, _ in results.values())
        total += counts
        print(f"{name:34} {dict(counts)}")
        for seed, (result, verdict) in results.items():
            if result == "wrong":
                print(f"  seed {seed}: {verdict.kind}: {verdict.words} {verdict.tags}")
    print(dict(total))
