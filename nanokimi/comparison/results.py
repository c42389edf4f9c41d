"""What results.json holds. Under --across it has `values`, each like a comparison of its own."""

import math
from collections.abc import Iterable

import numpy as np

from nanokimi.comparison import stats
from nanokimi.comparison.across import Case
from nanokimi.comparison.arms import Record, SettingsDict, tokens_of
from nanokimi.comparison.command import NO_EFFECT_ON_LOSS
from nanokimi.run.diagnosis import has_overfit

UNITS = {"val_loss": "nats per token", "val_bpb": "bits per byte"}

# What the summary of --across keeps. The rest is in each value's own results.json.
SHARED_FIELDS = ("arguments", "device", "metric")
VALUE_FIELDS = ("final_eval_tokens", "kneser_ney", "unequal_settings")
ARM_FIELDS = (
    *("name", "steps", "parameters", "loss", "losses", "best", "bracketed", "speedup"),
    "has_overfit",
)


def values_of(results: Record) -> list[Record]:
    """A comparison without --across is its own only value."""
    return results.get("values", [results])


def best_rate(row: Record) -> float | None:
    """None if the search may have met nothing but divergence."""
    is_found = row["bracketed"] or row["loss"] < math.inf
    return row["best"]["learning_rate"] if is_found else None


def spectrum(row: Record) -> list[list[float]]:
    """Under inspect_interval: its quartiles, averaged over the fresh seeds. Else empty."""
    spectra = [run["spectrum"] for run in row.get("finals", []) if run.get("spectrum")]
    return np.mean(spectra, axis=0).tolist() if spectra else []


def faults(finals: list[Record]) -> Record:
    """What would mislead in an arm's runs on the fresh seeds. A sound arm has no such key."""
    overfit = any(has_overfit(run.get("curve", [])) for run in finals)
    return {"has_overfit": True} if overfit else {}


def kneser_ney(bits_per_byte: float, remark: str, rows: list[Record], metric: str) -> Record:
    """Its `loss` is in the comparison's unit. Any finished run tells the bytes in a token."""
    record = {"baseline_bpb": bits_per_byte, "remark": remark}
    if metric == "val_bpb":
        return record | {"loss": bits_per_byte}
    for row in rows:
        for run in row["finals"]:
            if run.get("val_bpb"):
                return record | {"loss": bits_per_byte * run["val_loss"] / run["val_bpb"]}
    return record


def flattened(settings: SettingsDict) -> SettingsDict:
    """With each of optimizer_args under the name that it has as a flag."""
    flat = dict(settings)
    for key, value in flat.pop("optimizer_args").items():
        flat[f"optimizer_args.{key}"] = value
    return flat


def unequal_settings(rows: list[Record]) -> Record:
    """Each setting in which the winners differ: its values by arm, and the arms that swept it."""
    settings = {row["name"]: flattened(row["settings"]) for row in rows}
    unequal = {}
    for name in dict.fromkeys(name for own in settings.values() for name in own):
        values = {arm: own[name] for arm, own in settings.items() if name in own}
        if name.startswith("optimizer_args."):  # a model's own setting is no difference; this is
            values = {arm: values.get(arm, "not given") for arm in settings}
        first, *others = values.values()
        if name not in NO_EFFECT_ON_LOSS and any(value != first for value in others):
            swept = [row["name"] for row in rows if was_swept(name, row)]
            unequal[name] = {"values": values, "swept_for": swept}
    return unequal


def was_swept(setting: str, row: Record) -> bool:
    return any(setting in trial["point"] for trial in row["tuning"])


def summary(cases: list[Case], outcomes: list[Record]) -> Record:
    """Of all values. The intervals are drawn anew, wide enough to hold at all of them together."""
    values = []
    for case, outcome in zip(cases, outcomes):
        rows = [only(ARM_FIELDS, row) | {"tokens": tokens_of(row)} for row in outcome["arms"]]
        entry = {"value": case.value, "folder": case.folder_name} | only(VALUE_FIELDS, outcome)
        entry["arms"] = stats.judged(rows, n_tables=len(cases))
        entry["longer"] = [only(ARM_FIELDS, row) for row in outcome["longer"]]
        values.append(entry)
    return only(SHARED_FIELDS, outcomes[0]) | {"across": cases[0].setting, "values": values}


def only(fields: Iterable[str], record: Record) -> Record:
    return {name: record[name] for name in fields if name in record}
