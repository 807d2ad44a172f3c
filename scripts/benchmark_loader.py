"""Measure the loader beside RETURNN, h5py, Hugging Face datasets, trl, DataLoader and RAM.

Needs Linux and: pip install returnn dm-tree torch datasets trl
The sections at larger sizes need about 6 GB of disk, and run only if --only names them.
"""

import argparse
import ctypes
import os
import tempfile
import time
from pathlib import Path

# Before NumPy is imported: every figure is for one core, unless it says otherwise.
os.environ.update(OMP_NUM_THREADS="1", OPENBLAS_NUM_THREADS="1")

from loader_benchmark import feeding, headline, mapping, packing, pipelines, scaling
from loader_benchmark.measuring import Bench

SECTIONS = {
    "headline": headline.run,
    "wrappers": pipelines.wrappers,
    "cold": pipelines.cold,
    "text": pipelines.text,
    "packing": packing.run,
    "map-seq": mapping.run,
    "feeding": feeding.run,
}
LARGE_SECTIONS = {
    "ten-times": scaling.ten_times,
    "ten-million": scaling.ten_million,
}


def keep_freed_memory() -> None:
    """Give the peers their best case, in which glibc does not fault in each batch's pages anew."""
    mmap_threshold, trim_threshold = -3, -1
    ctypes.CDLL(None).mallopt(mmap_threshold, 32 << 20)
    ctypes.CDLL(None).mallopt(trim_threshold, 256 << 20)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    sections = SECTIONS | LARGE_SECTIONS
    parser.add_argument("--only", nargs="+", choices=sections, default=list(SECTIONS))
    parser.add_argument("--scale", type=float, default=1.0, help="multiplies every corpus's size")
    parser.add_argument("--dir", help="where the files go; for a cold cache, not a RAM disk")
    parser.add_argument("--cpu-time", action="store_true", help="steadier on a busy machine")
    args = parser.parse_args()
    keep_freed_memory()
    clock = time.process_time if args.cpu_time else time.perf_counter
    with tempfile.TemporaryDirectory(dir=args.dir) as folder:
        for section in args.only:
            sections[section](Bench(Path(folder), args.scale, clock))


if __name__ == "__main__":
    main()
