"""Lay the curves of several runs over each other, in one picture.

nanokimi plot out/muon out/adamw
nanokimi plot out/small out/large --by=time --to=sizes.png
"""

import os
import sys
from dataclasses import dataclass
from pathlib import Path
from typing import Literal

from nanokimi import plots, settings
from nanokimi.errors import UserError, plain_errors
from nanokimi.notes import note
from nanokimi.outputs import is_a_run
from nanokimi.run import curves
from nanokimi.run.checkpoint import find_run
from nanokimi.run.metrics import read_metrics
from nanokimi.run.resume import saved_settings

X_KEYS = {"steps": "step", "tokens": "tokens", "time": "train_seconds"}
MOST_RUNS = 10  # there are no more colours
TOKENS_DEPEND_ON = ("tokenizer", "vocab_size")


@dataclass
class PlotSettings:
    by: Literal["steps", "tokens", "time"] = "steps"  # what lies along the x axis
    to: str = "out/plot.png"  # the picture; only one that nanokimi drew is replaced


def main(arguments: list[str]) -> None:
    if {"-h", "--help"} & set(arguments):
        return print(settings.help_for(PlotSettings, __doc__))
    names, flags = settings.split_arguments(arguments, PlotSettings)
    cfg = settings.load(PlotSettings, [], flags)
    target = Path(cfg.to).expanduser()
    check_target(target)
    paths = find_runs(names)

    runs = {name: read_metrics(path) for name, path in zip(short_names(paths), paths)}
    for path, lines in zip(paths, runs.values()):
        if not lines:
            raise UserError(f"{path} has logged nothing yet")
    figure = curves.draw(runs, X_KEYS[cfg.by], comparable_loss(paths))
    target.parent.mkdir(parents=True, exist_ok=True)
    plots.save(figure, target)
    print(f"wrote {target}")


def check_target(target: Path) -> None:
    if target.suffix.lower() != ".png":
        raise UserError(f"to={target} must name a .png file")
    if target.exists() and not plots.is_ours(target):
        raise UserError(f"{target} exists, and nanokimi did not draw it: choose another --to")


def find_runs(names: list[str]) -> list[Path]:
    """Without a name, the newest run under out/."""
    runs = {}
    for path in map(find_run, names or [""]):
        if is_a_run(path):
            runs[path.resolve()] = path
        elif path.exists():  # out/* takes in more than runs
            note(f"{path} is not a run's folder: left out")
        else:
            raise UserError(f"there is no run in {path}")
    if not 1 <= len(runs) <= MOST_RUNS:
        raise UserError(f"a plot takes from 1 to {MOST_RUNS} runs, not {len(runs)}")
    return list(runs.values())


def short_names(paths: list[Path]) -> list[str]:
    """Without the folders that all of them share."""
    shared = os.path.commonprefix([path.resolve().parent.parts for path in paths])
    return ["/".join(path.resolve().parts[len(shared) :]) for path in paths]


def comparable_loss(paths: list[Path]) -> str:
    """A loss per token means nothing between runs whose tokens differ."""
    all_settings = [saved_settings(path) for path in paths]

    def differ_in(name: str) -> bool:
        return any(values.get(name) != all_settings[0].get(name) for values in all_settings)

    if differ_in("dataset"):
        note("the runs name different datasets, so their losses may not be comparable")
    return "val_bpb" if any(map(differ_in, TOKENS_DEPEND_ON)) else "val_loss"


if __name__ == "__main__":
    with plain_errors():
        main(sys.argv[1:])
