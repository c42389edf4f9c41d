"""What a comparison was made on, for a reader who has nothing but its report."""

import platform
from collections import defaultdict
from contextlib import suppress
from importlib import metadata
from pathlib import Path

import torch

from nanokimi.comparison import code
from nanokimi.comparison.arms import Arm, Comparison, Table, dataset_of, flattened
from nanokimi.comparison.configure import NO_EFFECT_ON_LOSS, short_name
from nanokimi.comparison.text import counted, format_settings
from nanokimi.files import cache_folder
from nanokimi.settings import checks
from nanokimi.settings.schema import Values

BUILT_IN = {"python": "Python's standard library", "shakespeare": "tiny Shakespeare"}


def facts(comparison: Comparison) -> dict[str, str]:
    by_table = {table.label: facts_of_table(table) for table in comparison.tables}
    found = {
        name: for_whom({label: own[name] for label, own in by_table.items()}, "at")
        for name in next(iter(by_table.values()))
    }
    baseline = comparison.tables[0].arms[0]
    fresh = ", ".join(str(trial.cfg.seed) for trial in baseline.finals)
    return found | {
        "seeds": f"{baseline.cfg.seed} for tuning; {fresh} for judging",
        "device": f"{comparison.device} ({platform.system()}, {platform.machine()})",
        "versions": versions(),
    }


def facts_of_table(table: Table) -> dict[str, str]:
    by_arm = {arm.name: facts_of_arm(arm) for arm in table.arms}
    return {
        name: for_whom({arm: own[name] for arm, own in by_arm.items()}, "for")
        for name in by_arm[table.arms[0].name]
    }


def facts_of_arm(arm: Arm) -> dict[str, str]:
    cfg = arm.winner
    data = dataset_of(cfg)
    text = BUILT_IN.get(cfg.dataset, cfg.dataset)
    if Path(text).is_relative_to(cache_folder()):
        text = "given from Python"
    size = f"{data.text.length:,} characters, " if data.text else ""
    total, active = arm.parameters
    sequences = cfg.tokens_per_step // cfg.block_size
    scored = min(len(data.val), cfg.final_eval_tokens or len(data.val))
    return {
        "text": f"{text}: {size}{len(data.train):,} tokens to train on",
        "validation": f"{scored:,} of {len(data.val):,} held-out tokens",
        "tokenizer": f"{cfg.tokenizer}, with {data.tokenizer.vocab_size:,} ids",
        "model": f"{short_name(cfg.model)}: {total:,} parameters, {active:,} active",
        "a run": f"{counted(arm.steps, 'step')} of {sequences} x {cfg.block_size} tokens, "
        f"{arm.tokens:,} in all",
    }


def for_whom(texts: dict[str, str], preposition: str) -> str:
    """Each text with the names that have it, unless all have the same."""
    names = defaultdict(list)
    for name, text in texts.items():
        names[text].append(name)
    if len(names) == 1:
        return next(iter(names))
    return "; ".join(f"{text} {preposition} {', '.join(names[text])}" for text in names)


def versions() -> str:
    release = ""
    with suppress(metadata.PackageNotFoundError):  # in a clone that is not installed
        release = f" {metadata.version('nanokimi')}"
    sources = code.digest(code.hashes(code.training_files()))[:8]
    return (
        f"nanokimi{release} (code {sources}), torch {torch.__version__}, "
        f"Python {platform.python_version()}"
    )


def scored_tokens(table: Table) -> int:
    """Of the final loss, or 0 if it is on the whole split."""
    limit = table.arms[0].cfg.final_eval_tokens
    return limit if any(len(dataset_of(arm.winner).val) > limit for arm in table.arms) else 0


def deciding(arm: Arm) -> Values:
    values = flattened(checks.with_widths(arm.winner))
    return {name: values[name] for name in values if name not in NO_EFFECT_ON_LOSS}


def unequal_settings(table: Table) -> dict[str, dict]:
    """Each setting in which the winners differ: its values by arm, and the arms that swept it."""
    settings = {arm.name: deciding(arm) for arm in table.arms}
    unequal = {}
    for name in dict.fromkeys(name for own in settings.values() for name in own):
        values = {arm: own[name] for arm, own in settings.items() if name in own}
        if name.startswith("optimizer_args."):  # a model's own setting is no difference; this is
            values = {arm: values.get(arm, "not given") for arm in settings}
        first, *others = values.values()
        if any(value != first for value in others):
            swept = [arm.name for arm in table.arms if name in ("learning_rate", *arm.sweeps)]
            unequal[name] = {"values": values, "swept_for": swept}
    return unequal


def equal_settings(comparison: Comparison) -> str:
    """Those that have one value in every arm that has them."""
    settings = [deciding(arm) for table in comparison.tables for arm in table.arms]
    unequal = {name for table in comparison.tables for name in unequal_settings(table)}
    values = {name: own[name] for own in settings for name in own if name not in unequal}
    equal = {n: x for n, x in values.items() if all(own.get(n, x) == x for own in settings)}
    return format_settings(equal)
