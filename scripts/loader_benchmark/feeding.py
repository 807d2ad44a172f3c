"""Training steps a second on a GPU, by how the batches get there and whether the loss is logged."""

import time
from collections.abc import Callable, Iterable
from dataclasses import replace
from typing import Any

from loader_benchmark.corpora import SPEECH
from loader_benchmark.measuring import Bench, open_hdf, print_table, versus
from toolkit import runs
from toolkit.datasets import Loader

CORPUS = replace(SPEECH, count=6_400, shortest=800, longest=1_600)
_WARM_UP_STEPS = 10


def run(bench: Bench) -> None:
    import torch

    if not torch.cuda.is_available():
        print("\nFeeding a GPU is not measured: PyTorch finds none.")
        return
    corpus = replace(CORPUS, count=max(round(CORPUS.count * bench.scale), 1_280))
    dataset, step = open_hdf(bench.file(corpus)), _training_step()

    def frames(**options: Any) -> Iterable[Any]:
        return (batch["data"] for batch in Loader(dataset, batch_size=64, **options))

    def pinned_by_torch() -> Iterable[Any]:
        options: dict[str, Any] = {"batch_size": None, "num_workers": 4, "pin_memory": True}
        return (x.cuda(non_blocking=True) for x in torch.utils.data.DataLoader(ready, **options))

    ready: Any = [torch.from_numpy(values) for values in frames()]
    resident = [values.cuda() for values in ready]
    ways: dict[str, Callable[[], Iterable[Any]]] = {
        "Resident on the GPU": lambda: resident,
        "Loader(device=)": lambda: frames(device="cuda"),
        "Loader(device=), 4 workers": lambda: frames(device="cuda", num_workers=4),
        "A plain copy of each batch": lambda: (torch.from_numpy(x).cuda() for x in frames()),
        "DataLoader, pinned, 4 workers, ready batches": pinned_by_torch,
    }
    with runs.start({}, dir=bench.folder / "feeding") as live:
        logs: tuple[Callable[..., object], ...] = (lambda **_: None, live.log)
        rates = {
            name: [max(_rate(way(), step, log) for _ in range(3)) for log in logs]
            for name, way in ways.items()
        }
    limit = rates["Resident on the GPU"][0]
    print_table(
        f"Feeding one {torch.cuda.get_device_name()}: the share of {limit:.1f} steps a second",
        ["Batches", "Without logging (target)", "With run.log (target)"],
        [[name, *(versus(rate / limit, 0.97) for rate in row)] for name, row in rates.items()],
    )


def _training_step() -> Callable[[Any], Any]:
    import torch

    layers: list[torch.nn.Module] = [torch.nn.Linear(80, 512)]
    for _ in range(12):
        layers += [torch.nn.Linear(512, 512), torch.nn.GELU()]
    model = torch.nn.Sequential(*layers).cuda()
    optimizer = torch.optim.AdamW(model.parameters(), fused=True)

    def step(frames: Any) -> Any:
        with torch.autocast("cuda", torch.bfloat16):
            loss = model(frames).float().square().mean()
        optimizer.zero_grad()
        loss.backward()
        optimizer.step()
        return loss

    return step


def _rate(batches: Iterable[Any], step: Callable[[Any], Any], log: Callable[..., object]) -> float:
    import torch

    count, start = 0, 0.0
    for count, frames in enumerate(batches, 1 - _WARM_UP_STEPS):
        log(loss=step(frames))
        if count == 0:
            torch.cuda.synchronize()
            start = time.perf_counter()
    torch.cuda.synchronize()
    return count / (time.perf_counter() - start)
