"""metrics.jsonl: one JSON object per logged step."""

import json
from collections.abc import Mapping
from contextlib import suppress
from pathlib import Path

from torch import Tensor

from nanokimi import files, scale
from nanokimi.errors import UserError
from nanokimi.notes import note

Metrics = dict  # one line: numbers, and lists of them, by name

RUNS_OWN = {
    "step", "tokens", "train_seconds", "loss", "lr", "grad_norm", "val_loss", "val_bpb",
    "baseline_bpb", "optimizer_bytes",
}  # fmt: skip


def model_metrics(stats: object) -> Metrics:
    """What a model's after_step returns. A name that the run uses itself gets a prefix."""
    if stats is None:
        return {}
    if not isinstance(stats, Mapping):
        raise UserError(f"after_step must return a dict or None, not {type(stats).__name__}")
    renamed = {}
    for name, value in stats.items():
        if name in RUNS_OWN:
            note(f"the run logs its own {name}, so the model's is logged as model_{name}")
            name = f"model_{name}"
        renamed[name] = value
    return renamed


def as_python(values: Mapping) -> Metrics:
    """Tensors and arrays as Python's numbers and lists, however they are nested."""

    def convert(value: object, name: str) -> object:
        if isinstance(value, Tensor):
            value = scale.full(value)
        if hasattr(value, "tolist"):
            value = value.tolist()
        if isinstance(value, Mapping):
            return {str(key): convert(item, name) for key, item in value.items()}
        if isinstance(value, list | tuple):
            return [convert(item, name) for item in value]
        if isinstance(value, int | float | str | None):
            return value
        note(f"the metric {name} holds a {type(value).__name__}, which is logged as null")
        return None

    return {str(name): convert(value, name) for name, value in values.items()}


def finite(line: Metrics) -> Metrics:
    """JSON has no NaN, nor the infinity that a gradient norm can be for a step under fp16."""
    return json.loads(json.dumps(line), parse_constant=lambda _: None)


def parse(text: bytes) -> Metrics | None:
    """None for a line that is not one of ours."""
    with suppress(ValueError, RecursionError):
        line = json.loads(text)
        if isinstance(line, dict) and isinstance(line.get("step"), int) and "tokens" in line:
            return line
    return None


def is_final(line: Metrics) -> bool:
    """Whether it is the line that ends a run, with the last evaluation."""
    return "optimizer_bytes" in line


def numbers_in(value: object, path: str = "") -> dict[str, float]:
    """The numbers in a value, however it is nested, by paths such as "/0/3"."""
    if isinstance(value, int | float):
        return {path: value}
    if isinstance(value, list | tuple):
        value = dict(enumerate(value))
    numbers: dict[str, float] = {}
    if isinstance(value, dict):
        for key, item in value.items():
            numbers |= numbers_in(item, f"{path}/{key}")
    return numbers


def read_lines(run: Path) -> list[bytes]:
    try:
        return (run / "metrics.jsonl").read_bytes().splitlines()
    except FileNotFoundError:
        return []


def read_metrics(run: Path) -> list[Metrics]:
    return [line for line in map(parse, read_lines(run)) if line]


def rewind(run: Path, step: int) -> None:
    """Drop the lines after a step, which will be written again. Lines of the user's own stay."""
    kept = []
    for text in read_lines(run):
        line = parse(text)
        is_torn = line is None and b'{"step": '.startswith(text[:9])  # cut short by a kill
        if not is_torn and (line is None or line["step"] <= step):
            kept.append(text + b"\n")
    files.write_bytes(run / "metrics.jsonl", b"".join(kept))


def append(run: Path, line: Metrics) -> None:
    with (run / "metrics.jsonl").open("a", encoding="utf-8") as file:
        file.write(json.dumps(line) + "\n")
