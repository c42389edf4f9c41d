"""An arm of a comparison: its settings, and what has been tried with it."""

from collections.abc import Iterable
from dataclasses import dataclass, field
from typing import Any

from nanokimi.comparison.stats import Curve
from nanokimi.plugins import models, optimizers
from nanokimi.settings import Config, checks

SettingsDict = dict[str, Any]  # some settings, by name
Record = dict[str, Any]  # results.json, or a part of it


@dataclass
class Arm:
    """An optimizer, a model or a variant. A point is a choice of the settings being tuned."""

    name: str
    cfg: Config
    sweeps: dict[str, list] = field(default_factory=dict)  # the values to try, by setting
    tried: list[Record] = field(default_factory=list)  # the tuning runs
    finals: list[Record] = field(default_factory=list)  # the winner, on each fresh seed

    def ignores(self, setting: str) -> bool:
        """Whether every run has this setting, but this model or optimizer has no use for it."""
        if setting == "balance_rate":  # 0 turns off even a kind of balancing that takes no rate
            return not hasattr(models.load(self.cfg.model).Model, "after_step")
        if all(setting in models.unused_settings(cfg.values) for cfg in self.candidates()):
            return True
        return setting in optimizers.unused_settings(self.rule, self.cfg.optimizer_args)

    @property
    def rule(self) -> optimizers.Rule:
        return optimizers.rule_for(self.cfg.optimizer, self.cfg.optimizer_args)

    def swept_values(self) -> int:
        return sum(len(values) for values in self.sweeps.values())

    def candidates(self) -> list[Config]:
        """Its settings as configured, and with each swept value."""
        cfgs = [self.cfg]
        for name, values in self.sweeps.items():
            cfgs += [changed(self.cfg, {name: value}) for value in values]
        return cfgs

    def best(self) -> SettingsDict:
        """The point with the lowest loss. A tie goes to the lower rate."""
        winner = min(self.tried, key=lambda run: (run["loss"], run["point"]["learning_rate"]))
        return winner["point"]

    def curve(self) -> Curve:
        """The loss at each rate that was tried with the best of the other settings."""
        best = self.best()
        losses = {}
        for run in self.tried:
            rate = run["point"]["learning_rate"]
            if run["point"] == best | {"learning_rate": rate}:
                losses[rate] = run["loss"]
        return losses


def candidates(arms: Iterable[Arm]) -> list[Config]:
    return [cfg for arm in arms for cfg in arm.candidates()]


def tokens_of(record: Record) -> int:
    """The tokens in one run of an arm's winner."""
    values = record["settings"]
    sequences = values["batch_size"] * values["gradient_accumulation_steps"]
    return record["steps"] * sequences * values["block_size"]


def changed(cfg: Config, point: SettingsDict) -> Config:
    """A copy of the settings, with the point's values read as if they were flags."""
    return checks.checked(cfg.replace(**point))
