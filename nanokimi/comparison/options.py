"""compare.py's own flags. The other words of its command line are train.py's."""

import argparse
import re
from dataclasses import dataclass, field

from nanokimi.errors import UserError

# Each is far above real use: a larger number is a slip that would run for weeks.
MOST = 100  # trials, seeds, arms, or swept values for one arm
MOST_VALUES = 20  # of --across
FEWEST_TRIALS = 3  # a rate, and one on each side of it


@dataclass
class Options:
    optimizers: list[str] = field(default_factory=list)
    models: list[str] = field(default_factory=list)
    variants: list[str] = field(default_factory=list)
    sweep: list[str] = field(default_factory=list)
    across: list[str] = field(default_factory=list)
    trials: int = 5
    seeds: int = 5
    speedup: bool | None = None
    jobs: int = 0
    threads: int = 1


def parse(arguments: list[str], about: str | None) -> tuple[Options, list[str]]:
    parser = argparse.ArgumentParser(
        prog="compare.py",
        description=about,
        formatter_class=argparse.RawDescriptionHelpFormatter,
        allow_abbrev=False,  # --seed, --model and --optimizer are train.py's
        exit_on_error=False,
    )
    add = parser.add_argument
    add("--optimizers", metavar="A,B", type=split, help="names or plug-in files (adamw,muon)")
    add("--models", metavar="A,B", type=split, help="k2, k3, gpt2 or plug-in files")
    add("--variants", metavar="A.py,B.py", type=split, help="config files, laid over the others")
    add("--sweep", metavar="[ARM:]NAME=X,Y", action="append", help="tune this too; may be repeated")
    add("--across", metavar="NAME=X,Y", action="append", help="repeat it all at each value")
    add("--trials", metavar="N", type=int, help="runs to tune each arm's rate (5)")
    add("--seeds", metavar="N", type=int, help="fresh seeds for each winner (5)")
    add("--speedup", action=argparse.BooleanOptionalAction, help="train the baseline longer too")
    add("--jobs", metavar="N", type=int, help="runs at once (one for each core; 1 on a GPU)")
    add("--threads", metavar="N", type=int, help="of each run (1)")
    try:
        options, rest = parser.parse_known_args(arguments, Options())
    except argparse.ArgumentError as error:
        raise UserError(str(error)) from None

    if len(options.across) > 1:
        raise UserError("--across takes one setting: give each a comparison of its own")
    for name, least in {"trials": FEWEST_TRIALS, "seeds": 1, "jobs": 0, "threads": 1}.items():
        if not least <= getattr(options, name) <= MOST:
            raise UserError(f"--{name} must be {least} or more, and at most {MOST}")
    return options, rest


def split(text: str) -> list[str]:
    """At the commas, but not at those inside a value such as (0.9,0.99)."""
    entries = [entry.strip() for entry in re.split(r",(?![^(\[]*[)\]])", text)]
    if "" in entries:
        raise UserError(f"the list {text!r} has an empty entry")
    return entries


def name_and_values(flag: str, text: str) -> tuple[str, list[str]]:
    name, _, listed = text.partition("=")
    if not name or not listed.strip():
        raise UserError(f"{flag} takes NAME=X,Y, not {text!r}")
    if listed.count(",") > 10 * MOST:  # before split(), which is slow on so many
        raise UserError(f"{flag} has too many values")
    return name.strip().replace("-", "_"), split(listed.removesuffix(","))
