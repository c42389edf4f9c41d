"""An arm of a comparison: its settings, and what has been tried with it."""

from collections.abc import Iterable
from dataclasses import dataclass, field, replace
from typing import TYPE_CHECKING, Any

from nanokimi import plugins, settings
from nanokimi.comparison.stats import Curve
from nanokimi.errors import UserError
from nanokimi.plugins import models

if TYPE_CHECKING:
    from train import Settings

SettingsDict = dict[str, Any]  # some settings, by name
Record = dict[str, Any]  # results.json, or a part of it


@dataclass
class Arm:
    """An optimizer, a model or a variant. A point is a choice of the settings being tuned."""

    name: str
    cfg: "Settings"
    sweeps: dict[str, list] = field(default_factory=dict)  # the values to try, by setting
    tried: list[Record] = field(default_factory=list)  # the tuning runs
    finals: list[Record] = field(default_factory=list)  # the winner, on each fresh seed

    def ignores(self, setting: str) -> bool:
        """Whether every run has this setting, but this model or optimizer has no use for it."""
        if setting == "balance_rate":  # 0 turns off even a kind of balancing that takes no rate
            return not hasattr(models.model_class(models.load(self.cfg.model)), "after_step")
        if all(setting in models.unused_settings(cfg) for cfg in self.candidates()):
            return True
        return plugins.ignores(self.cfg.optimizer, setting, self.cfg.optimizer_args)

    def swept_values(self) -> int:
        return sum(len(values) for values in self.sweeps.values())

    def candidates(self) -> list["Settings"]:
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


def candidates(arms: Iterable[Arm]) -> list["Settings"]:
    return [cfg for arm in arms for cfg in arm.candidates()]


def tokens_of(record: Record) -> int:
    """The tokens in one run of an arm's winner."""
    values = record["settings"]
    sequences = values["batch_size"] * values["gradient_accumulation_steps"]
    return record["steps"] * sequences * values["block_size"]


def changed(cfg: "Settings", point: SettingsDict) -> "Settings":
    """A copy of the settings, with the point's values read as if they were flags."""
    layers = [settings.read_flag(type(cfg), name, value) for name, value in point.items()]
    values = settings.merge([{"optimizer_args": cfg.optimizer_args}, *layers])
    try:
        return replace(cfg, **values)
    except ValueError as error:  # sizes that do not fit together
        raise UserError(error) from None
