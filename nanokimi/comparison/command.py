"""compare.py's own flags, and their limits. The other words of its command line are train.py's."""

import argparse
import math
from itertools import product
from pathlib import Path
from typing import NamedTuple

from nanokimi import settings
from nanokimi.comparison.arms import SettingsDict
from nanokimi.errors import UserError
from nanokimi.notes import note
from nanokimi.plugins import given

# Each is far above real use: a larger number is a slip that would run for weeks.
MAX_TRIALS = 100
MAX_SEEDS = 100
MAX_SWEPT = 100  # values for one arm, over all its sweeps
MAX_ARMS = 100

MIN_TRIALS = 3  # a rate, and one on each side of it
LONGER = (1.5, 2, 3, 4)  # the baseline's budgets under --speedup, in multiples of max_iters
DEFAULT_CONFIG = "config/compare.py"
NO_MINUTES = (
    "minutes would give the arms different numbers of steps, so a comparison cannot use it: "
    "choose --size=N instead"
)

# The lowest layer of every arm's settings. A comparison evaluates hundreds of times, and on a
# large text train.py's defaults would spend most of its time on that.
DEFAULTS = {"eval_tokens": 16384, "final_eval_tokens": 131072}

# Arms that differed in one of these could not be paired, or would not be in one folder.
SHARED = ("dataset", "documents", "val_split", "seed", "final_eval_tokens", "out_dir")
# A comparison sets these itself.
OVERRIDDEN = ("eval_interval", "sample_tokens", "quiet", "overwrite", "tensorboard")
INTERVALS = ("log_interval", "checkpoint_interval", "inspect_interval")
NO_EFFECT_ON_LOSS = (*OVERRIDDEN, *INTERVALS, "eval_tokens")
NOT_SWEPT = ("learning_rate", "max_iters", "optimizer", "model", "init_from", *SHARED)


class Recipe(NamedTuple):
    """What the command line says about one arm. "" leaves the choice to the configs."""

    model: str
    variant: str
    optimizer: str

    @property
    def name(self) -> str:
        names = [Path(part).name.removesuffix(".py") for part in self if part]
        return " ".join(name.removeprefix(given.PREFIX) for name in names)


def parse(arguments: list[str], about: str | None) -> tuple[argparse.Namespace, list[str]]:
    parser = argparse.ArgumentParser(
        prog="compare.py",
        description=about,
        formatter_class=argparse.RawDescriptionHelpFormatter,
        allow_abbrev=False,  # --seed, --model and --optimizer are train.py's
    )
    add = parser.add_argument
    add("--optimizers", metavar="A,B", help="names or plug-in files (adamw,muon)")
    add("--models", metavar="A,B", help="k2, gpt2 or plug-in files")
    add("--variants", metavar="A.py,B.py", help="config files, each laid over the others")
    add("--sweep", metavar="[ARM:]NAME=X,Y", action="append", default=[], help="may be repeated")
    add("--across", metavar="NAME=X,Y", action="append", help="repeat it all at each value")
    add("--trials", metavar="N", type=int, default=5, help="runs to tune each arm's rate (5)")
    add("--seeds", metavar="N", type=int, default=3, help="fresh seeds for each winner (3)")
    add(
        "--speedup",
        action=argparse.BooleanOptionalAction,
        help="find how much longer the baseline must train (--across does, in coarser steps)",
    )
    options, rest = parser.parse_known_args(arguments)

    if options.across and len(options.across) > 1:
        raise UserError("--across takes one setting: give each a comparison of its own")
    if options.speedup is False and not options.across:
        note("--no-speedup has no effect without --across")
    if not MIN_TRIALS <= options.trials <= MAX_TRIALS:
        raise UserError(f"--trials must be {MIN_TRIALS} or more, and at most {MAX_TRIALS}")
    if not 1 <= options.seeds <= MAX_SEEDS:
        raise UserError(f"--seeds must be 1 or more, and at most {MAX_SEEDS}")
    return options, rest


def recipes(options: argparse.Namespace, flags: SettingsDict) -> list[Recipe]:
    """Every combination of the listed models, variants and optimizers."""
    models = listed(options, "models")
    variants = listed(options, "variants")
    optimizers = listed(options, "optimizers")
    if not (models or variants or optimizers):
        optimizers = ["adamw", "muon"]
    if optimizers and "optimizer" in flags:
        raise UserError("name the optimizers to compare with --optimizers=A,B, not --optimizer")
    if models and "model" in flags:
        raise UserError("name the models to compare with --models=A,B, not --model")

    lists = [models or [""], variants or [""], optimizers or [""]]
    count = math.prod(map(len, lists))
    if count > MAX_ARMS:
        raise UserError(f"that makes {count:,} arms, and a comparison may have at most {MAX_ARMS}")
    combinations = [Recipe(*parts) for parts in product(*lists)]
    names = [recipe.name for recipe in combinations]
    if "" in names or len(set(names)) < len(names):
        raise UserError(f"every arm needs a name or file name of its own, but they are {names}")
    return combinations


def listed(options: argparse.Namespace, flag: str) -> list[str]:
    """The entries of --optimizers, --models or --variants. Empty without the flag."""
    value = getattr(options, flag, None)
    if value is None:
        return []
    entries = [entry.strip() for entry in value.split(",")]
    if "" in entries:
        raise UserError(
            f"--{flag}={value} has an empty entry: every arm needs a name or a file of its own"
        )
    return entries


def split_sweep(sweep: str, arm_names: list[str]) -> tuple[str, str, list]:
    """[ARM:]NAME=X,Y as the arm ("" for all of them), the setting and its values."""
    # An arm's name may itself hold a colon or an equals sign.
    owners = [name for name in arm_names if sweep.startswith(f"{name}:")]
    owner = max(owners, key=len, default="")
    target, _, text = sweep.removeprefix(f"{owner}:").partition("=")
    unknown_owner, _, name = target.rpartition(":")

    if not name or "" in [word.strip() for word in text.removesuffix(",").split(",")]:
        raise UserError(f"--sweep takes NAME=X,Y, with nothing left empty, not {sweep!r}")
    values = settings.literal(f"[{text}]")  # a value can hold commas, as in (0.9,0.99)
    if not isinstance(values, list):  # some of them are bare words
        values = [settings.literal(word.strip()) for word in text.removesuffix(",").split(",")]
    if not values:
        raise UserError(f"--sweep takes NAME=X,Y, but {sweep!r} has no values")

    name = name.replace("-", "_")
    if name in ("size", "minutes"):
        raise UserError(f"--sweep cannot tune {name}, since more is better: use --across size=1,2")
    if name in NOT_SWEPT:
        raise UserError(f"--sweep takes NAME=X,Y for any setting but {', '.join(NOT_SWEPT)}")
    if name in NO_EFFECT_ON_LOSS:
        raise UserError(f"--sweep {name}: that setting has no effect on the final loss")
    return unknown_owner or owner, name, values


def check_flags(flags: SettingsDict) -> None:
    if settings.literal(flags.get("minutes", 0)):
        raise UserError(NO_MINUTES)
    for name in OVERRIDDEN:
        if name in flags:
            note(f"--{name} has no effect on a comparison")
    if flags.get("out_dir") == "":
        note("--out_dir is empty, so the comparison goes to out/compare")
