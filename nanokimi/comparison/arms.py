"""A comparison has a table for each value of --across, a table has arms, and an arm has trials."""

import math
from dataclasses import dataclass, field
from functools import cached_property
from itertools import combinations
from statistics import mean, median, stdev
from typing import TYPE_CHECKING, NamedTuple

import numpy as np

from nanokimi import loader
from nanokimi.comparison import stats
from nanokimi.once import once_per_command
from nanokimi.plugins import models
from nanokimi.settings import Config, checks
from nanokimi.settings.schema import Values

if TYPE_CHECKING:
    from data import Dataset

UNITS = {"val_loss": "nats per token", "val_bpb": "bits per byte"}


@dataclass
class Trial:
    point: Values  # the settings that are being tuned, or the seed
    cfg: Config
    # Once it has run:
    key: str = ""
    result: dict = field(default_factory=dict)  # its result.json
    loss: float = math.inf  # which stays if it diverged

    @property
    def run(self) -> str:
        return f"runs/{self.key}"


class Speedup(NamedTuple):
    """The baseline's cost over an arm's, at the arm's loss."""

    tokens: float
    steps: float
    seconds: float
    reached: bool  # or else these are bounds


@dataclass(eq=False)
class Arm:
    """An optimizer, a model or a variant."""

    name: str
    cfg: Config
    sweeps: dict[str, list] = field(default_factory=dict)  # the values to try, by setting
    tuning: list[Trial] = field(default_factory=list)
    finals: list[Trial] = field(default_factory=list)  # the winner, on each fresh seed
    speedup: Speedup | None = None

    def candidates(self) -> list[Config]:
        """Its settings as configured, and with each swept value."""
        points = [{name: value} for name, values in self.sweeps.items() for value in values]
        return [self.cfg, *(changed(self.cfg, point) for point in points)]

    @property
    def n_swept(self) -> int:
        return sum(map(len, self.sweeps.values()))

    @property
    def best(self) -> Values:
        """The point with the lowest loss. A tie goes to the lower rate."""
        return min(self.tuning, key=lambda trial: (trial.loss, trial.cfg.learning_rate)).point

    @property
    def by_rate(self) -> stats.Curve:
        """The loss at each rate that was tried with the best of the other settings."""
        best = self.best
        return {
            trial.cfg.learning_rate: trial.loss
            for trial in sorted(self.tuning, key=lambda trial: trial.cfg.learning_rate)
            if trial.point == best | {"learning_rate": trial.cfg.learning_rate}
        }

    @property
    def is_bracketed(self) -> bool:
        return stats.is_bracketed(self.by_rate)

    @property
    def always_diverged(self) -> bool:
        return all(trial.loss == math.inf for trial in self.tuning)

    # Once it has been judged:

    @cached_property
    def winner(self) -> Config:
        return changed(self.cfg, self.best)

    @cached_property
    def parameters(self) -> tuple[int, int]:
        """All, and those that one token uses."""
        vocab_size = dataset_of(self.winner).tokenizer.vocab_size
        return models.count_parameters(models.build(self.winner.values, vocab_size))

    @property
    def losses(self) -> list[float]:
        return [trial.loss for trial in self.finals]

    @property
    def loss(self) -> float:
        return mean(self.losses)

    @property
    def has_diverged(self) -> bool:
        return math.inf in self.losses

    @property
    def spread(self) -> float | None:
        return None if self.has_diverged or len(self.finals) < 2 else stdev(self.losses)

    @property
    def steps(self) -> int:
        return self.cfg.max_iters

    @property
    def tokens(self) -> int:
        return self.steps * self.winner.tokens_per_step

    @property
    def seconds(self) -> float:
        return median(trial.result["train_seconds"] for trial in self.finals)

    @property
    def optimizer_bytes(self) -> int:
        return self.finals[0].result["optimizer_bytes"]

    @property
    def has_overfit(self) -> bool:
        cfg = self.cfg
        repeats_text = cfg.max_iters * cfg.tokens_per_step > len(dataset_of(cfg).train)
        return repeats_text and any(stats.has_overfit(t.result["curve"]) for t in self.finals)

    @property
    def spectrum(self) -> list[list[float]]:
        """Under inspect_interval: its quartiles, averaged over the fresh seeds. Else empty."""
        spectra = [
            trial.result["spectrum"] for trial in self.finals if trial.result.get("spectrum")
        ]
        return np.mean(spectra, axis=0).tolist() if spectra else []


class Pair(NamedTuple):
    arm: Arm
    against: Arm
    outcome: stats.Outcome


@dataclass
class Table:
    """The first arm is the baseline."""

    arms: list[Arm]
    label: str = ""  # NAME=X under --across
    value: float | str = ""
    longer: dict[float, Arm] = field(default_factory=dict)  # the baseline, by multiple of its steps

    @property
    def rows(self) -> list[Arm]:
        return self.arms + [self.longer[factor] for factor in sorted(self.longer)]

    @property
    def n_pairs(self) -> int:
        return math.comb(len(self.arms), 2)


@dataclass
class Comparison:
    tables: list[Table]
    across: str  # the setting, if there is one
    metric: str  # one of UNITS
    device: str
    arguments: list[str]
    command: str  # that repeats it

    @property
    def unit(self) -> str:
        return UNITS[self.metric]

    @property
    def n_intervals(self) -> int:
        return sum(table.n_pairs for table in self.tables)

    def pair(self, arm: Arm, against: Arm) -> Pair:
        return Pair(arm, against, stats.paired(arm.losses, against.losses, self.n_intervals))

    def pairs(self, table: Table) -> list[Pair]:
        return [self.pair(later, earlier) for earlier, later in combinations(table.arms, 2)]

    def kneser_ney(self, table: Table) -> float:
        """What counting reaches, in our unit. Any finished run tells the bytes in a token."""
        bits_per_byte = dataset_of(table.arms[0].cfg).baseline().bits_per_byte
        for arm in table.arms:
            for trial in arm.finals:
                if trial.result.get("val_bpb"):
                    return bits_per_byte * trial.loss / trial.result["val_bpb"]
        return math.nan


def changed(cfg: Config, point: Values) -> Config:
    """A copy of the settings, with the point's values read as if they were flags."""
    return checks.checked(cfg.replace(**point))


def flattened(cfg: Config) -> Values:
    """With each of optimizer_args under the name that it has as a flag."""
    values = dict(cfg.values)
    arguments = values.pop("optimizer_args")
    return values | {f"optimizer_args.{key}": value for key, value in arguments.items()}


def data_settings(cfg: Config) -> Values:
    return vars(cfg.part(loader.top_level("data").DataSettings))


def dataset_of(cfg: Config) -> "Dataset":
    """As it was when this command first read it."""
    return read_dataset(tuple(data_settings(cfg).items()))


@once_per_command
def read_dataset(settings: tuple[tuple[str, object], ...]) -> "Dataset":
    data = loader.top_level("data")
    return data.dataset_for(data.DataSettings(**dict(settings)))
