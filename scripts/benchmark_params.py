"""Time the config tree beside Lingvo, OmegaConf, Fiddle and ml_collections.

    LINGVO_PATH=DIR python scripts/benchmark_params.py [--settings 10000]

The tree has nodes of 20 settings, in groups of 10. Each figure is the least CPU time of a few
runs, as a share of Lingvo's. lingvo_peer.py says what DIR is.
"""

import argparse
import copy
import functools
import gc
import os
import subprocess
import sys
import tempfile
import time

import fiddle
import ml_collections
from fiddle import printing
from lingvo_peer import import_hyperparams
from omegaconf import OmegaConf

from toolkit import params

VALUES = {f"key{i}": [i, i / 7, f"name {i}", i % 8 == 3, None][i % 5] for i in range(19)}
VALUES["shape"] = [3, 3]
TARGETS = {"Define": 1, "FromText": 1, "Copy": 0.5, "ToText": 0.5, "attribute read": 0.25}


def nested(settings, make):
    """Build the tree; `make` turns a dict into one node."""
    groups = range(max(1, settings // (10 * len(VALUES))))
    return make({f"g{g}": make({f"n{n}": make(VALUES) for n in range(10)}) for g in groups})


def reads(tree):
    def run():
        for _ in range(2000):
            _ = tree.g0.n1.key0, tree.g0.n2.key1, tree.g0.n3.key2, tree.g0.n4.shape

    return run


def lingvo_style(module, settings):
    def make(values):
        node = module.Params()
        for name, value in values.items():
            node.Define(name, value, "A setting.")
        return node

    tree = nested(settings, make)
    text = tree.ToText()
    return {
        "Define": lambda: nested(settings, make),
        "FromText": functools.partial(tree.Copy().FromText, text),
        "Copy": tree.Copy,
        "ToText": tree.ToText,
        "attribute read": reads(tree),
    }


def other(define, to_text):
    tree = define()
    return {
        "Define": define,
        "Copy": lambda: copy.deepcopy(tree),
        "ToText": lambda: to_text(tree),
        "attribute read": reads(tree),
    }


def anything(**values):
    return values


def seconds(operation, repeats):
    times = []
    for _ in range(repeats):
        gc.collect()
        start = time.process_time()
        operation()
        times.append(time.process_time() - start)
    return min(times)


def measure(operations, repeats=7):
    gc.freeze()  # Otherwise each library pays for collecting among the others' objects.
    return {name: seconds(operation, repeats) for name, operation in operations.items()}


def import_seconds(module):
    code = f"import time; t = time.process_time(); import {module}; print(time.process_time() - t)"
    with tempfile.TemporaryDirectory() as cache:  # Both start from compiled files.
        env = {**os.environ, "PYTHONPYCACHEPREFIX": cache, "PYTHONDONTWRITEBYTECODE": ""}
        runs = [subprocess.check_output([sys.executable, "-c", code], env=env) for _ in range(6)]
    return min(map(float, runs))


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--settings", type=int, default=10_000)
    size = parser.parse_args().settings

    lingvo = measure(lingvo_style(import_hyperparams(), size))
    ours = measure(lingvo_style(params, size))
    larger = measure(lingvo_style(params, 10 * size), repeats=3)
    makers = {
        "OmegaConf": (lambda: OmegaConf.create(nested(size, dict)), OmegaConf.to_yaml),
        "Fiddle": (
            lambda: nested(size, lambda values: fiddle.Config(anything, **values)),
            printing.as_str_flattened,
        ),
        "ml_collections": (lambda: nested(size, ml_collections.ConfigDict), str),
    }
    peers = {name: measure(other(*maker), repeats=2) for name, maker in makers.items()}

    print(f"| {size:,} settings | Lingvo, ms | toolkit | Target | {' | '.join(peers)} | 10x tree |")
    print("|---" * (5 + len(peers)) + "|")
    for name, target in TARGETS.items():
        shares = [f"{t[name] / lingvo[name]:.2f}" if name in t else "" for t in peers.values()]
        row = [name, f"{1000 * lingvo[name]:.1f}", f"{ours[name] / lingvo[name]:.2f}", str(target)]
        print(f"| {' | '.join([*row, *shares])} | {larger[name] / ours[name]:.1f}x |")
    share = import_seconds("toolkit.params") / import_seconds("omegaconf")
    print(f"\n`import toolkit.params` takes {share:.2f} of OmegaConf's time (target: 0.25).")


if __name__ == "__main__":
    main()
