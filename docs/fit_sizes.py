"""Sweep the rates and the decay at the small sizes, and fit the rules of --size.

python -m docs.fit_sizes fit bible.txt python foldoc.txt   print the rules
python -m docs.fit_sizes check perl.txt                    try them on new text

Each run is kept as a line of docs/size_sweeps.csv, under its text's name, and is
not trained again. So those two commands train nothing, and need no such files.
docs/results.md has the method.
"""

import csv
import math
import sys
import tempfile
from itertools import product
from pathlib import Path
from typing import NamedTuple

import numpy as np

import nanokimi
from nanokimi.device import keep_freed_memory
from nanokimi.errors import Diverged, plain_errors
from nanokimi.run.watch import unwatched
from nanokimi.settings.sizes import LARGEST_FITTED, NAMES, SIZES, rates_for, rounded

RUNS = Path(__file__).with_name("size_sweeps.csv")
MODELS = ("k2", "gpt2", "k3")
OPTIMIZERS = ("muon", "adamw")
RATES = ("learning_rate", "adamw_learning_rate")
STRIDES = {"learning_rate": 2, "adamw_learning_rate": 2.5, "weight_decay": 4}  # between runs
FIRST_GUESS = {
    "muon": {"learning_rate": 0.02, "adamw_learning_rate": 0.03, "weight_decay": 0.1},
    "adamw": {"learning_rate": 0.006, "adamw_learning_rate": 0.03, "weight_decay": 0.2},
}
WIDE = 256  # size 1 at this width costs less than size 3, and says more about the exponents
Rates = dict[str, float]


class Case(NamedTuple):
    model: str
    optimizer: str
    size: int
    n_embd: int
    text: str


class Sweep(NamedTuple):
    """A parabola of the loss over the logarithm of one setting, the others being held."""

    case: Case
    name: str
    best: float
    curvature: float


# Training


def loss_of(case: Case, rates: Rates) -> float:
    """The final validation loss, from the kept runs or else from a new one."""
    key = [*map(str, case._replace(text=Path(case.text).stem))]
    key += [f"{rates[name]:g}" for name in NAMES]
    with RUNS.open(newline="") as file:
        for *row, kept in csv.reader(file):
            if row == key:
                return float(kept)
    loss = train(case, rates)
    with RUNS.open("a", newline="") as file:
        csv.writer(file, lineterminator="\n").writerow([*key, f"{loss:.4f}"])
    return round(loss, 4)


def train(case: Case, rates: Rates) -> float:
    print("training", *case, *rates.values(), file=sys.stderr, flush=True)
    wider = {"n_embd": WIDE, "n_head": WIDE // 64} if case.n_embd == WIDE else {}
    with tempfile.TemporaryDirectory() as folder, unwatched():
        try:
            run = nanokimi.fit(
                model=case.model,
                optimizer=case.optimizer,
                size=case.size,
                dataset=case.text,
                vocab_size=1024,
                val_split="end",
                **wider,
                **rates,
                eval_interval=0,
                checkpoint_interval=0,
                final_eval_tokens=32768,
                out_dir=folder,
                quiet=True,
            )
        except Diverged:
            return math.inf
    return run.metrics[-1]["val_loss"]


# Sweeping


def sweep(case: Case, start: Rates, name: str) -> Sweep:
    """Walk downhill until both neighbours are worse, for at most two strides."""
    stride = STRIDES[name]

    def at(position: float) -> Rates:
        return start | {name: rounded(start[name] * stride**position)}

    def around(position: int) -> list[float]:
        return [loss_of(case, at(position + offset)) for offset in (-1, 0, 1)]

    position = 0
    below, middle, above = around(position)
    while middle > min(below, above) and abs(position) < 2:
        position += -1 if below < above else 1
        below, middle, above = around(position)

    bend = below - 2 * middle + above
    if middle > min(below, above) or not 0 < bend < math.inf:  # no valley, so it gets no weight
        return Sweep(case, name, at(position)[name], 0)
    vertex = position + (below - above) / (2 * bend)
    return Sweep(case, name, at(vertex)[name], bend / math.log(stride) ** 2)


def sweep_all(model: str, optimizer: str, texts: list[str]) -> list[Sweep]:
    """Size 1 on every text. The expensive runs take the texts in turn, and fewer settings."""
    sweeps = []
    start = FIRST_GUESS[optimizer]
    for text in texts:
        case = Case(model, optimizer, 1, SIZES[1].n_embd, text)
        found = [sweep(case, start, name) for name in NAMES]  # they share the run at the start
        start = {s.name: s.best for s in found}
        sweeps += found
    typical = {name: at_size_1(sweeps, name, exponent=0) for name in NAMES}

    for size, n_embd, turn, names in larger_runs(model):
        case = Case(model, optimizer, size, n_embd, texts[turn])
        shrink = (SIZES[1].n_embd / n_embd) ** 0.5
        start = {name: rounded(value * shrink) for name, value in typical.items()}
        sweeps += [sweep(case, start, name) for name in names]
    return sweeps


def larger_runs(model: str) -> list[tuple[int, int, int, tuple[str, ...]]]:
    """The size, its width, which text, and the settings to sweep."""
    rate: tuple[str, ...] = ("learning_rate",)
    plan = [(2, SIZES[2].n_embd, MODELS.index(model) - 1, rate)]
    if model == "k2":
        plan += [(3, SIZES[3].n_embd, 0, NAMES), (3, SIZES[3].n_embd, 1, rate), (1, WIDE, 2, RATES)]
    return plan


# Fitting. A sweep counts as much as its parabola is steep, so a fit minimises their summed loss.


def log_width(case: Case) -> float:
    return math.log(case.n_embd / SIZES[1].n_embd)


def fit_exponent(sweeps: list[Sweep], name: str) -> float:
    """The slope of log(best) over log(width), with a level of its own for each text."""
    sweeps = [s for s in sweeps if s.name == name]
    texts = sorted({s.case.text for s in sweeps})
    rows = np.array([[log_width(s.case), *(s.case.text == t for t in texts)] for s in sweeps])
    targets = np.log([s.best for s in sweeps])
    weights = np.sqrt([s.curvature for s in sweeps])
    slope, *_ = np.linalg.lstsq(rows * weights[:, None], targets * weights, rcond=None)[0]
    return round(float(slope), 2)


def at_size_1(sweeps: list[Sweep], name: str, exponent: float) -> float:
    sweeps = [s for s in sweeps if s.name == name]
    levels = [math.log(s.best) - exponent * log_width(s.case) for s in sweeps]
    return math.exp(np.average(levels, weights=[s.curvature + 1e-6 for s in sweeps]))


def fit(texts: list[str]) -> tuple[dict, dict]:
    """AT_SIZE_1 and EXPONENTS. K2 has the most sweeps, and gives all models their exponents."""
    levels = {}
    exponents = {}
    for optimizer in OPTIMIZERS:
        k2 = sweep_all("k2", optimizer, texts)
        # The loss hardly depends on the decay, so these sweeps cannot tell a trend in it.
        exponents[optimizer] = (*(fit_exponent(k2, name) for name in RATES), 0.0)
        for model in MODELS:
            sweeps = sweep_all(model, optimizer, texts)
            values = [at_size_1(sweeps, *pair) for pair in zip(NAMES, exponents[optimizer])]
            levels[model, optimizer] = tuple(map(rounded, values))
    return levels, exponents


def check(model: str, optimizer: str, size: int, text: str) -> list[float]:
    """The losses at half the size's rate, at its rate, and at twice that."""
    case = Case(model, optimizer, size, SIZES[size].n_embd, text)
    rates = rates_for(size, model, optimizer)
    tried = [rates | {"learning_rate": rates["learning_rate"] * factor} for factor in (0.5, 1, 2)]
    return [loss_of(case, values) for values in tried]


def print_check(text: str) -> None:
    print("model optimizer size    half     own   twice  above the best")
    for model, optimizer, size in product(MODELS, OPTIMIZERS, range(1, LARGEST_FITTED + 1)):
        half, own, twice = check(model, optimizer, size, text)
        excess = own / min(half, own, twice) - 1
        print(f"{model:5} {optimizer:9} {size:4} {half:7.3f} {own:7.3f} {twice:7.3f}  {excess:.2%}")


def main(arguments: list[str]) -> None:
    match arguments:
        case ["fit", *texts] if len(texts) >= 3:
            levels, exponents = fit(texts)
            print(f"AT_SIZE_1 = {levels}\nEXPONENTS = {exponents}")
        case ["check", text]:
            print_check(text)
        case _:
            sys.exit(__doc__)


if __name__ == "__main__":
    keep_freed_memory()
    with plain_errors():
        main(sys.argv[1:])
