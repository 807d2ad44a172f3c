"""Calls a `pymod-name` module as RASR does, with made-up segments. `--*.fault=` makes it fail."""

import importlib
import json
import os
import signal
import subprocess
import sys
import time
from pathlib import Path

import numpy as np

options = dict(argument.removeprefix("--*.").split("=", 1) for argument in sys.argv[1:])
if "record" in options:
    helper = subprocess.Popen(["sleep", "600"], close_fds=False)
    pids = [os.getpid(), helper.pid]
    Path(options["record"]).write_text(json.dumps({"pids": pids, **options}))
sys.path.insert(0, options["pymod-path"])
module = importlib.import_module(options["pymod-name"])
if options["pymod-name"].startswith("toolkit") and "toolkit" in sys.modules:
    sys.exit("RASR's Python has no toolkit")

names = [f"corpus/{number}" for number in range(int(options.get("segments", 6)))]
if "corpus.segments.file" in options:
    listed = Path(options["corpus.segments.file"]).read_text().split()
    names = [name for name in listed if name in names]
if "corpus.segment-order" not in options:
    names = names[int(options.get("corpus.select-partition", 0)) :]
    names = names[:: int(options.get("corpus.partition", 1))]
    np.random.default_rng(int(options["seed"])).shuffle(names)
names = module.getSegmentList("corpus", names)

call, fault, config = options.get("call"), options.get("fault"), options["pymod-config"]
if call == "control":
    control = module.init(name="Sprint.PythonControl", config=config, reference=None)
    control.init_processing(input_dim=2, output_dim=5)
else:
    module.init(
        inputDim=2, outputDim=5, config=config, targetMode="target-generic", allowDownsampling=0
    )

for place, name in enumerate(names):
    number = int(name.split("/")[1])
    features = np.arange(2 * (number + 2), dtype=np.float32).reshape(2, -1) + number
    labels = np.arange(0, number + 2, int(options.get("reduce", 1)), dtype=np.int32) % 5
    text = " " + "Otter é " * number
    if place == 2 and fault:
        print("the flow network is broken", file=sys.stderr, flush=True)
        if fault == "segfault":
            os.kill(os.getpid(), signal.SIGSEGV)
        elif fault == "hang":
            time.sleep(600)
        elif fault.startswith("exit"):
            os._exit(int(fault[4:]))
        labels = {"short": labels[1:], "label": labels + 5}.get(fault, labels)
    if call == "control":
        control.process_segment(
            name=name,
            orthography=text,
            features=features,
            alignment=labels,
            soft_alignment=None,
            speaker_name="ab"[number % 2],
        )
    elif call == "alignment":
        module.feedInputAndTargetAlignment(features, labels, segmentName=name)
    elif call == "orth":
        module.feedInputAndTargetSegmentOrth(features, text, segmentName=name)
    elif call == "unsupervised":
        module.feedInputUnsupervised(features, segmentName=name)
    else:
        module.feedInputAndTarget(features, None, name, text, labels, speaker_gender="f")
(control if call == "control" else module).exit()
sys.exit(7 if fault == "at-end" else 0)
