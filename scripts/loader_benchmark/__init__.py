"""The parts of scripts/benchmark_loader.py."""
