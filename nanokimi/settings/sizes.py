"""The settings that follow the model, the size and the amount of text. Nothing here reads a file.

`choose` is the rule. train.py's defaults suit a few megabytes. A run passes over a few pages many
times, and with those defaults it would learn them by heart. docs/results.md has the measurements.
"""

import math
from collections.abc import Callable, Collection
from typing import NamedTuple

from nanokimi.errors import UserError
from nanokimi.settings.schema import Values

FRESH_PASSES = 4  # teach almost as much as fresh text would (arXiv 2305.16264)
FEWEST_STEPS = 10
FINE_TUNING_PASSES = 5  # at most: the model knows the language already
FINE_TUNING_RATE = 0.15  # of each of these
RATES = ("learning_rate", "adamw_learning_rate", "sparse_learning_rate")


class Text(NamedTuple):
    n_bytes: int  # of the training split, or 0 if it came as tokens
    n_tokens: Callable[[Values], int]  # of that split, under these settings' tokenizer


def choose(settings: Values, free: Collection[str], text: Text) -> Values:
    """Values for the `free` settings, which the user has not given.

    `settings` has the defaults with `of_size` laid over them, and then the user's own.
    Each step below sees what the steps before it chose.
    """
    now = dict(settings)

    def take(values: Values) -> None:
        now.update({name: value for name, value in values.items() if name in free})

    if now["val_split"] == "end" or not text.n_bytes:  # nanoGPT's split, so score as it does
        take({"eval_overlap": False})
    if text.n_bytes and now["tokenizer"] == "bpe" and "vocab_size" in free:
        take(vocabulary(text.n_bytes, now["vocab_size"], may_be_bytes="tokenizer" in free))
    n_tokens = max(1, text.n_tokens(now))

    if is_speedrun(now):
        if not now["size"]:
            take(speedrun_shape(n_tokens))
            take(speedrun_rates(now))
            take({"batch_size": max(1, SPEEDRUN_STEP // now["block_size"])})
        if now["init_from"] == "scratch":
            take(speedrun_table(now, n_tokens))
        if now["master_weights"] or now["zero_stage"] > 1:  # then a model cannot empty its table
            take({"ngram_dropout": 8.0})

    take({"max_iters": steps_within(now["max_iters"], now, n_tokens)})
    if now["max_iters"] < settings["max_iters"]:
        take({"warmup_iters": min(now["warmup_iters"], warmup_iters(now["max_iters"]))})

    if now["init_from"] == "scratch":
        take(against_overfitting(now, n_tokens))
    else:  # at the rates of pretraining, or with a strong decay, a model loses what it has learnt
        take({name: rounded(FINE_TUNING_RATE * now[name]) for name in RATES})
    if passes(now, n_tokens) > FRESH_PASSES:  # so that the best checkpoint is a good one
        take({"eval_interval": min(now["eval_interval"], max(1, now["max_iters"] // 8))})
    if needs_resets(now):
        take(speedrun_resets(now, n_tokens))
    return {name: value for name, value in now.items() if value != settings[name]}


# ---- The text ----


def vocabulary(n_bytes: int, largest: int, may_be_bytes: bool) -> Values:
    """A merged token is of use only if the text has it often enough to learn it."""
    n_merges = 128 * ((n_bytes + 20_000) // 60_000)
    if not n_merges and may_be_bytes:
        return {"tokenizer": "byte", "vocab_size": 257}
    return {"vocab_size": min(largest, 256 + max(128, n_merges))}


def steps_per_pass(settings: Values, n_tokens: int) -> float:
    """As data/batches.py cuts the text."""
    n_windows = max(1, n_tokens // settings["block_size"] - 1)
    return n_windows / (settings["batch_size"] * settings["gradient_accumulation_steps"])


def passes(settings: Values, n_tokens: int) -> float:
    return settings["max_iters"] / steps_per_pass(settings, n_tokens)


def most_passes(n_tokens: int) -> float:
    """Beyond these, a text has little more to teach."""
    return min(max(FRESH_PASSES, 45 * (8000 / n_tokens) ** 0.25), 45)


def steps_within(budget: int, settings: Values, n_tokens: int) -> int:
    """As many of these steps as the text is good for."""
    per_pass = steps_per_pass(settings, n_tokens)
    n_passes = min(budget / per_pass, most_passes(n_tokens))
    if settings["init_from"] != "scratch":
        n_passes = min(n_passes, FINE_TUNING_PASSES)
    elif needs_resets(settings) and n_passes > 1:  # the table is at its best as a pass ends
        n_passes = max(1, int(min(n_passes, most_passes(n_tokens) / SPEEDRUN_PACE)))
    return min(budget, max(FEWEST_STEPS, round(n_passes * per_pass)))


def against_overfitting(settings: Values, n_tokens: int) -> Values:
    """Both grow with the passes. The decay stops where the weights remember about three."""
    n_passes = passes(settings, n_tokens)
    # Weights last 1 / (rate * decay) steps, so three passes at a rate of 0.02 give the 17.
    decay = min(0.03 * n_passes, 17 / steps_per_pass(settings, n_tokens), 1)
    values = {"weight_decay": max(settings["weight_decay"], rounded(decay))}
    if isinstance(settings.get("dropout"), int | float):  # a plug-in's may be anything
        width = settings["n_embd"] if isinstance(settings.get("n_embd"), int) else 64
        dropout = min(0.0045 * (n_passes - FRESH_PASSES) * width / 64, 0.3)
        values["dropout"] = max(settings["dropout"], round(dropout, 2))
    return values


# ---- The speedrun model ----

SPEEDRUN_STEP = 1024  # tokens
SPEEDRUN_PACE = 3.5  # it needs so many times fewer passes than K2
MOST_RESETS = 100


def is_speedrun(settings: Values) -> bool:
    """config/models/speedrun.py, or a copy of it."""
    return "ngram_resets" in settings


def speedrun_shape(n_tokens: int) -> Values:
    """The copy head gains from a long context, but a pass needs many windows to shuffle."""
    block_size = 2 ** int(math.log2(min(max(64, n_tokens // 64), 1024)))
    return {
        "block_size": block_size,
        "attention_window": 32,
        "rope_theta": 100.0,
        "n_layer": 3,
        "head_dim": 16,
        "n_experts": 0,
        "mlp_dim": 96,
        "ns_steps": 4,
    }


def speedrun_rates(settings: Values) -> Values:
    rates = {
        "learning_rate": rounded(0.75 * settings["learning_rate"]),  # each optimizer has its own
        "adamw_learning_rate": 0.02,
        "sparse_learning_rate": 0.05,
    }
    if settings["init_from"] == "scratch":
        rates["weight_decay"] = 0.3
    return rates


def speedrun_table(settings: Values, n_tokens: int) -> Values:
    """Narrow rows, so that there can be many. Up to a megabyte of text they take 13 MB at most."""
    most_rows = min(max(200_000, n_tokens // 3), 1_000_000)
    values: Values = {"ngram_dim": 16, "ngram_rows": min(max(4096, 8 * n_tokens), most_rows)}
    if settings["tokenizer"] in ("byte", "char"):
        return values | {"ngram_orders": (2, 3, 4, 5, 7), "copy_orders": (2, 3, 4, 6, 10)}
    return values | {"ngram_orders": (2, 3, 4)}


def needs_resets(settings: Values) -> bool:
    """Whether there is a table that no dropout guards."""
    if not is_speedrun(settings) or settings["init_from"] != "scratch":
        return False
    return bool(settings["ngram_orders"]) and not settings["ngram_dropout"]


def speedrun_resets(settings: Values, n_tokens: int) -> Values:
    """Empty the table once a pass, so that the run ends one pass after the last time."""
    per_pass = max(1, steps_per_pass(settings, n_tokens))
    n_passes = math.ceil(settings["max_iters"] / per_pass - 0.1)  # a tenth over is only rounding
    n_resets = min(n_passes - 1, MOST_RESETS)
    if n_resets < 1:
        return {}
    resets = [round(settings["max_iters"] - n * per_pass) for n in range(n_resets, 0, -1)]
    # On the way the table is only partly filled, so no earlier step can be the best.
    return {"ngram_resets": tuple(filter(None, resets)), "eval_interval": 0}


# ---- The size ----


class Size(NamedTuple):
    n_layer: int
    n_head: int
    n_embd: int
    block_size: int
    batch_size: int
    gradient_accumulation_steps: int
    max_iters: int

    @property
    def tokens_per_step(self) -> int:
        return self.block_size * self.batch_size * self.gradient_accumulation_steps

    @property
    def tokens(self) -> int:
        return self.tokens_per_step * self.max_iters


# Each has about 1.85 times the active parameters of the last, and trains on 2.15 times the tokens.
SIZES = {
    1: Size(2, 2, 48, 64, 16, 1, 150),
    2: Size(3, 2, 64, 64, 24, 1, 220),
    3: Size(3, 3, 96, 64, 32, 1, 340),
    4: Size(4, 4, 128, 128, 24, 1, 460),
    5: Size(5, 5, 160, 128, 32, 1, 750),
    6: Size(6, 6, 192, 256, 24, 1, 1150),
    7: Size(6, 4, 256, 256, 32, 1, 1900),
    8: Size(8, 5, 320, 256, 48, 1, 2600),
    9: Size(10, 6, 384, 512, 16, 2, 4200),
    10: Size(10, 8, 512, 512, 16, 3, 6200),
    11: Size(12, 10, 640, 512, 16, 4, 10000),
    12: Size(16, 12, 768, 512, 8, 12, 14000),
}


def warmup_iters(max_iters: int) -> int:
    return min(max_iters // 10, 200)


LARGEST_FITTED = 3  # the rules are extrapolated to the sizes above
NAMES = ("learning_rate", "adamw_learning_rate", "weight_decay")

# Their values at size 1.
AT_SIZE_1 = {
    ("k2", "muon"): (0.028, 0.063, 0.043),
    ("k2", "adamw"): (0.0076, 0.051, 0.085),
    ("gpt2", "muon"): (0.025, 0.042, 0.049),
    ("gpt2", "adamw"): (0.0039, 0.11, 0.055),
    ("k3", "muon"): (0.016, 0.047, 0.095),
    ("k3", "adamw"): (0.0067, 0.058, 0.019),
}
# Each goes as this power of the width.
EXPONENTS = {"muon": (-0.74, -0.54, 0.0), "adamw": (-0.73, -0.24, 0.0)}


def rates_for(size: int, model: str, optimizer: str) -> dict[str, float]:
    """A model that was not fitted takes K2's."""
    at_size_1 = AT_SIZE_1.get((model, optimizer), AT_SIZE_1["k2", optimizer])
    wider = SIZES[size].n_embd / SIZES[1].n_embd
    rules = zip(NAMES, at_size_1, EXPONENTS[optimizer])
    return {name: rounded(value * wider**exponent) for name, value, exponent in rules}


def rounded(value: float) -> float:
    return float(f"{value:.2g}")


def of_size(size: int, model: str, recipe: str, max_iters: int | None = None) -> Values:
    """The warm-up follows max_iters, if that is given. Config files can read these values."""
    if size not in SIZES:
        raise UserError(f"size must be from 1 to {max(SIZES)}, or 0 for off, not {size}")
    values: Values = SIZES[size]._asdict()
    values["warmup_iters"] = warmup_iters(max(0, max_iters or values["max_iters"]))
    return values | rates_for(size, model, recipe)


def largest_for(n_tokens: int) -> int:
    """The largest size that a text is enough for, with passes to spare."""
    most_tokens = n_tokens * max(FRESH_PASSES, most_passes(n_tokens) / 2)
    return max((n for n, size in SIZES.items() if size.tokens <= most_tokens), default=1)
