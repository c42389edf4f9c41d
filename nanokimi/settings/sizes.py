"""What --size sets, and what a run says about it."""

from collections.abc import Mapping
from typing import NamedTuple

from nanokimi.errors import UserError
from nanokimi.plugins import optimizers

# Up to four passes teach almost as much as fresh text would (arXiv 2305.16264).
FRESH_PASSES = 4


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


def nearest_fitted(model: str, recipe: str) -> str:
    """Whose rule to follow: other models take K2's."""
    return model if (model, recipe) in AT_SIZE_1 else "k2"


def rates_for(size: int, model: str, optimizer: str) -> dict[str, float]:
    model = nearest_fitted(model, optimizer)
    wider = SIZES[size].n_embd / SIZES[1].n_embd
    rules = zip(NAMES, AT_SIZE_1[model, optimizer], EXPONENTS[optimizer])
    return {name: rounded(value * wider**exponent) for name, value, exponent in rules}


def rounded(value: float) -> float:
    return float(f"{value:.2g}")


def settings_for(size: int, model: str, optimizer: str, max_iters: int | None = None) -> dict:
    """The warm-up follows max_iters, if that is given. Nothing else follows another setting."""
    if size not in SIZES:
        raise UserError(f"size must be from 1 to {max(SIZES)}, or 0 for off, not {size}")
    values: dict = SIZES[size]._asdict()
    values["warmup_iters"] = warmup_iters(max(0, max_iters or values["max_iters"]))
    return values | rates_for(size, model, optimizer)


def chosen_for(settings: Mapping) -> dict:
    """The size's values, for the settings that this model and this optimizer leave to it."""
    rule = optimizers.rule_for(settings["optimizer"], settings["optimizer_args"])
    chosen = settings_for(settings["size"], settings["model"], rule.recipe, settings["max_iters"])
    if rule.finds_its_rate:
        del chosen["learning_rate"], chosen["adamw_learning_rate"]
    return {name: value for name, value in chosen.items() if name in settings}


def overridden(settings: Mapping) -> list[str]:
    return [name for name, value in chosen_for(settings).items() if settings[name] != value]


def description(settings: Mapping) -> str:
    """For a run's opening lines."""
    remarks = ["{size}, {max_iters:,} steps at a rate of {learning_rate:g}".format_map(settings)]
    chosen = chosen_for(settings)
    recipe = optimizers.rule_for(settings["optimizer"], settings["optimizer_args"]).recipe
    model = nearest_fitted(settings["model"], recipe)
    if "learning_rate" in chosen:
        if (model, recipe) != (settings["model"], settings["optimizer"].lower()):
            remarks.append(f"its rates were fitted for {model} with {recipe}")
        if settings["size"] > LARGEST_FITTED:
            remarks.append(f"the rates are extrapolated from sizes 1 to {LARGEST_FITTED}")
    missing = [name for name in ("n_layer", "n_head", "n_embd") if name not in chosen]
    if missing:
        remarks.append(f"this model has no {', '.join(missing)} for it to set")
    if names := overridden(settings):
        remarks.append(f"overridden: {', '.join(names)}")
    return "; ".join(remarks)


def largest_for(n_tokens: int) -> int:
    """The largest size that a text of so many training tokens is enough for, or 0."""
    fitting = [n for n, size in SIZES.items() if size.tokens <= FRESH_PASSES * n_tokens]
    return max(fitting, default=0)
