"""Settings that follow the amount of text, where the user has not given them.

The defaults suit a megabyte or more. A run passes over a few pages many times, and without these
it would learn them by heart. docs/results.md has the texts that the rule was fitted on.
"""

import math
from contextlib import suppress

from nanokimi.errors import UserError
from nanokimi.loader import top_level
from nanokimi.notes import muted
from nanokimi.plugins import optimizers
from nanokimi.run import checkpoint
from nanokimi.settings import Config, sizes
from nanokimi.settings.schema import Values

SMALL = 750_000  # bytes of training text
FEWEST_FOR_BPE = 100_000  # in less, most merged tokens are too rare to learn

# About the default run's time, in more and smaller steps.
SMALL_STEPS = {"max_iters": 800, "batch_size": 12, "momentum": 0.95}
MOST_PASSES = 45
FEW_TOKENS = 9000  # get that many passes, and four times as many get half
MOST_FINE_TUNING_PASSES = 5  # the model knows the language already
FINE_TUNING_RATE = 0.15  # of each of these
RATES = ("learning_rate", "adamw_learning_rate", "sparse_learning_rate")
FEWEST_STEPS = 10
N_EVALUATIONS = 8

# At MOST_PASSES. With fewer passes they are less, in proportion.
MOST_DROPOUT = 0.35
MOST_DECAY = 0.7
MOST_DECAY_PER_PASS = 20  # summed over its steps: the weights must remember a few passes


def adapted(cfg: Config) -> Config:
    """The settings for this text. They remember what was chosen, for the run's opening lines."""
    if cfg.init_from == "resume":
        return cfg
    chosen: Values = {}
    with suppress(UserError), muted():  # the run will meet the same errors and give the notes
        n_bytes = small_bytes(cfg)
        rules = (vocabulary, steps, against_overfitting) if n_bytes else ()
        for rule in (gentler_rates, *rules):
            values = rule(cfg.replace(**chosen), n_bytes)
            chosen |= {name: values[name] for name in values if is_open(cfg, name)}
        return with_choice(cfg, chosen, n_bytes)
    return cfg


def small_bytes(cfg: Config) -> int:
    """The bytes of the training text, or 0 if it is not small."""
    data = top_level("data")
    n_bytes = data.training_bytes(cfg.part(data.DataSettings))
    return n_bytes if n_bytes < SMALL else 0


def is_open(cfg: Config, name: str) -> bool:
    """Whether this run has the setting, has a use for it, and has not been given it."""
    rule = optimizers.rule_for(cfg.optimizer, cfg.optimizer_args)
    is_used = name in cfg.values and name not in optimizers.unused_settings(
        rule, cfg.optimizer_args
    )
    return is_used and name not in cfg.given


def gentler_rates(cfg: Config, n_bytes: int) -> Values:
    """At the rates of pretraining, fine-tuning wrecks what the model has learnt."""
    rule = optimizers.rule_for(cfg.optimizer, cfg.optimizer_args)
    if cfg.init_from == "scratch" or rule.finds_its_rate:
        return {}
    return {name: sizes.rounded(FINE_TUNING_RATE * getattr(cfg, name)) for name in RATES}


def vocabulary(cfg: Config, n_bytes: int) -> Values:
    if cfg.tokenizer != "bpe" or "vocab_size" in cfg.given:
        return {}
    is_long_run = cfg.max_iters * cfg.tokens_per_step > sizes.FRESH_PASSES * n_bytes
    if n_bytes < FEWEST_FOR_BPE and is_long_run and "tokenizer" not in cfg.given:
        return {"tokenizer": "byte", "vocab_size": 257}
    return {"vocab_size": 512}


def steps(cfg: Config, n_bytes: int) -> Values:
    if "max_iters" in cfg.given:
        return {}
    values: Values = {"max_iters": cfg.max_iters}
    if cfg.init_from == "scratch" and not cfg.size and "batch_size" not in cfg.given:
        values = dict(SMALL_STEPS)
    most = most_steps(cfg.replace(**values), n_tokens(cfg))
    values["max_iters"] = min(values["max_iters"], most)
    if values["max_iters"] < cfg.max_iters:
        values["warmup_iters"] = min(cfg.warmup_iters, sizes.warmup_iters(values["max_iters"]))
    return values


def against_overfitting(cfg: Config, n_bytes: int) -> Values:
    steps_per_pass = n_tokens(cfg) / cfg.tokens_per_step
    passes = cfg.max_iters / steps_per_pass
    if passes <= sizes.FRESH_PASSES:
        return {}
    interval = min(cfg.eval_interval, max(1, cfg.max_iters // N_EVALUATIONS))
    values: Values = {"eval_interval": interval}
    if cfg.init_from != "scratch":  # a strong decay would erase what the model has learnt
        return values

    strength = min(1, passes / MOST_PASSES)
    decay = min(strength * MOST_DECAY, MOST_DECAY_PER_PASS / steps_per_pass)
    values["weight_decay"] = max(cfg.weight_decay, sizes.rounded(decay))
    if isinstance(cfg.values.get("dropout"), int | float):  # a plug-in's may be anything
        values["dropout"] = max(cfg.dropout, sizes.rounded(strength * MOST_DROPOUT))
    return values


def most_steps(cfg: Config, n_tokens: int) -> int:
    """Beyond these, a small text has little more to teach."""
    passes = MOST_PASSES * min(1, math.sqrt(FEW_TOKENS / n_tokens))
    if cfg.init_from != "scratch":
        passes = MOST_FINE_TUNING_PASSES
    return max(FEWEST_STEPS, int(passes * n_tokens / cfg.tokens_per_step))


def n_tokens(cfg: Config) -> int:
    """Of the training split. A small text is tokenized at once, and the cache keeps it."""
    inherited = None if cfg.init_from == "scratch" else checkpoint.find(cfg.init_from).tokenizer
    data = top_level("data")
    return max(1, len(data.dataset_for(cfg.part(data.DataSettings), inherited).train))


def with_choice(cfg: Config, chosen: Values, n_bytes: int) -> Config:
    changes = {name: value for name, value in chosen.items() if value != getattr(cfg, name)}
    if not changes:
        return cfg
    listed = ", ".join(f"{name}={value}" for name, value in changes.items())
    reasons = ["this is fine-tuning"] if cfg.init_from != "scratch" else []
    reasons += [f"{n_bytes / 1000:,.0f} KB is little to train on"] if n_bytes else []
    return cfg.replace(**changes).remarked("chosen", f"{listed}, since {' and '.join(reasons)}")
