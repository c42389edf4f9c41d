"""inspect.jsonl: what a step did to each matrix, measured from the weights before and after it.

So it is all that the step did, whoever did it: the optimizer, its decay and QK-Clip. A step that
fp16's scaler skipped shows as the zeros that it was.
"""

import json
import re
from contextlib import suppress
from pathlib import Path

import numpy as np
import torch
from torch import Tensor, nn

from nanokimi import files, scale
from nanokimi.run.state import gather_weights

FILE = "inspect.jsonl"
MOST_VALUES = 64

Update = dict  # one line: step, name, singular_values, update_rms and weight_rms


class Recorder:
    def __init__(self, model: nn.Module, world: scale.World, interval: int) -> None:
        self.model = model
        self.world = world
        self.interval = interval
        self.before: dict[str, Tensor] = {}

    def has_work(self, step: int) -> bool:
        return self.interval > 0 and 0 in (step % self.interval, (step + 1) % self.interval)

    def after(self, step: int, run: Path) -> None:
        """Record this step if it is due, and keep the weights if the next one is."""
        weights = self.matrices()
        lines = [measure(step, name, old, weights[name]) for name, old in self.before.items()]
        self.before = weights if (step + 1) % self.interval == 0 else {}

        self.world.first(lambda: append(run, lines))

    def matrices(self) -> dict[str, Tensor]:
        """On rank 0, whole and in full precision."""
        weights = gather_weights(self.model, self.world)
        convolutions = [m for m in self.model.modules() if hasattr(m, "kernel_size")]
        filters = {p for module in convolutions for p in module.parameters()}
        matrices = {}
        for name, p in self.model.named_parameters():
            is_matrix = p.ndim >= 2 and p.numel() not in (0, max(p.shape))
            if is_matrix and p.requires_grad and name in weights:
                is_stack = p.ndim == 3 and p not in filters
                matrices[name] = weights[name] if is_stack else weights[name].flatten(1)
        return matrices


def measure(step: int, name: str, before: Tensor, after: Tensor) -> Update:
    change = after - before
    return {
        "step": step,
        "name": name,
        "singular_values": spectrum(change) if change.isfinite().all() else [],
        "update_rms": rms(change),
        "weight_rms": rms(after),
    }


def spectrum(change: Tensor) -> list[float]:
    """Largest first, at evenly spaced ranks. A stack's matrices have theirs sorted together."""
    values = torch.linalg.svdvals(change.double()).flatten().sort(descending=True).values
    kept = values[evenly_spaced(len(values), MOST_VALUES)]
    return [float(f"{value:.6g}") for value in kept.tolist()]


def evenly_spaced(length: int, most: int) -> list[int]:
    """Indices, from the first to the last."""
    return np.linspace(0, length - 1, min(length, most)).round().astype(int).tolist()


def rms(tensor: Tensor) -> float:
    return tensor.double().square().mean().sqrt().item()


def append(run: Path, lines: list[Update]) -> None:
    """A matrix that has blown up gets no line: the run is about to say so."""
    if lines:
        with (run / FILE).open("a", encoding="utf-8") as file:
            file.writelines(json.dumps(line) + "\n" for line in lines if line["singular_values"])
        files.flush(run / FILE)  # before any checkpoint that comes after them


def read(run: Path) -> list[Update]:
    lines = []
    with suppress(FileNotFoundError):
        for text in (run / FILE).read_bytes().splitlines():
            with suppress(ValueError):  # cut short by a kill
                lines.append(json.loads(text))
    return lines


def rewind(run: Path, step: int) -> None:
    """Drop the lines after a step, which will be written again."""
    if (run / FILE).exists():
        kept = [json.dumps(line) + "\n" for line in read(run) if line["step"] <= step]
        files.write_bytes(run / FILE, "".join(kept).encode())


def block_of(name: str) -> str:
    """The numbered block that holds a matrix, such as "blocks.3", or else ""."""
    match = re.match(r"((?:.*?\.)??\d+)\.", name)
    return match[1] if match else ""


def quartiles(lines: list[Update]) -> list[list[float]]:
    """Three curves that sum up these spectra: each as shares of its largest value, at every 5% of
    its length. Empty if no matrix moved."""
    shares = []
    for values in (line["singular_values"] for line in lines if line["update_rms"]):
        places = np.linspace(0, 1, len(values))
        shares.append(np.interp(np.linspace(0, 1, 21), places, values) / values[0])
    return np.quantile(shares, [0.25, 0.5, 0.75], axis=0).round(6).tolist() if shares else []
