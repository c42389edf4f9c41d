"""--across NAME=X,Y: the same arms at each value of one setting."""

import math
import re
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from itertools import combinations

from nanokimi import settings
from nanokimi.comparison.arms import Arm, SettingsDict, changed
from nanokimi.comparison.command import NO_EFFECT_ON_LOSS
from nanokimi.comparison.configure import note_only_for
from nanokimi.comparison.trials import DATA_SETTINGS
from nanokimi.errors import UserError
from nanokimi.files import json_hash
from nanokimi.notes import note
from nanokimi.once import one_command
from nanokimi.settings import Config, checks

MAX_VALUES = 20
TOKENS_PER_STEP = ("batch_size", "gradient_accumulation_steps", "block_size")
MAX_ROUNDING = 0.02  # of a run's tokens, to make a whole number of steps
WORK = ("n_layer", "n_embd", "max_iters", *TOKENS_PER_STEP)  # sizes must differ in one of these
REFUSED = {
    "seed": "every value is judged on several seeds, and --seeds=N says how many",
    "learning_rate": "it is tuned at every value",
    "out_dir": "all values go into one folder",
    "init_from": "every run starts from scratch",
    "minutes": "the arms would get different numbers of steps. Use --across size=1,2,3",
    "final_eval_tokens": "it changes no run, only how it is measured",
    "accept_code_change": "it has no effect on the final loss",
    **dict.fromkeys(NO_EFFECT_ON_LOSS, "it has no effect on the final loss"),
}


@dataclass
class Case:
    """The comparison at one value."""

    setting: str
    text: str  # the value, as it was typed
    arms: list[Arm]

    @property
    def label(self) -> str:
        return f"{self.setting}={self.text}"

    @property
    def value(self) -> float | str:
        return number_or_text(self.text)

    @property
    def folder_name(self) -> str:
        """Safe in any file system and any link, and different for different values."""
        safe = re.sub(r"[^a-z0-9_.=-]", "_", self.label.lower())[:60].rstrip(".")
        return safe if safe == self.label else f"{safe}-{json_hash(self.label)[:8]}"


def load_cases(
    across: str, flags: SettingsDict, load_arms: Callable[[SettingsDict], list[Arm]]
) -> list[Case]:
    """Each value is a flag of a new load, so that whatever follows from it does."""
    setting, texts = split_across(across)
    if setting in flags:
        raise UserError(f"--across sets {setting}, so leave out --{setting}")

    cases = []
    with one_command():
        for text in texts:
            with errors_at(f"{setting}={text}"):
                cases.append(Case(setting, text, load_arms(flags | {setting: text})))
        check_arms(cases)

        if setting in TOKENS_PER_STEP:
            keep_tokens(cases, load_arms(flags))
        elif any(arm.ignores(setting) for arm in cases[0].arms):
            keep_unaffected_arms(cases, load_arms(flags))
    return cases


def split_across(across: str) -> tuple[str, list[str]]:
    """NAME=X,Y as the setting and its values. Numbers are put in order."""
    setting, _, listed = across.partition("=")
    setting = setting.strip().replace("-", "_")
    if listed.count(",") > 10 * MAX_VALUES:  # before the slow pattern below
        raise UserError(f"--across takes at most {MAX_VALUES} values")
    outside_brackets = r",(?![^(\[]*[)\]])"  # a value can hold commas, as in (0.9,0.99)
    texts = [text.strip() for text in re.split(outside_brackets, listed.removesuffix(","))]

    if not setting or "" in texts:
        raise UserError(f"--across takes NAME=X,Y, with nothing left empty, not {across!r}")
    if setting in REFUSED:
        raise UserError(f"--across cannot vary {setting}: {REFUSED[setting]}")
    if len(texts) == 1:
        raise UserError(f"--across needs two values or more. For one, use --{setting}={texts[0]}")
    if len(texts) > MAX_VALUES:
        raise UserError(f"--across takes at most {MAX_VALUES} values")
    for text in texts:
        if texts.count(text) > 1:
            raise UserError(f"--across has {setting}={text} twice: leave one out")

    if not any(isinstance(number_or_text(text), str) for text in texts):
        texts.sort(key=number_or_text)
    return setting, texts


def number_or_text(text: str) -> float | str:
    value = settings.literal(text)
    if isinstance(value, int | float) and not isinstance(value, bool):
        return value
    return text


@contextmanager
def errors_at(label: str) -> Iterator[None]:
    """Say at which value an error arose. A comparison without --across has no label."""
    try:
        yield
    except UserError as error:
        if not label:
            raise
        raise UserError(f"at {label}: {error}") from None


def check_arms(cases: list[Case]) -> None:
    first = cases[0]
    for case in cases:
        if [arm.name for arm in case.arms] != [arm.name for arm in first.arms]:
            raise UserError(
                f"{first.label} and {case.label} leave different arms to train, since some have "
                "the same settings at one of them: leave out that value, or those arms"
            )
        with errors_at(case.label):
            for arm in case.arms:
                checks.checked(arm.cfg)

    swept = {name for arm in first.arms for name in arm.sweeps}
    if first.setting in swept:
        raise UserError(f"{first.setting} is in both --across and --sweep: leave one out")
    if first.setting in TOKENS_PER_STEP and swept & set(TOKENS_PER_STEP):
        name = min(swept & set(TOKENS_PER_STEP))
        raise UserError(
            f"across {first.setting} all runs see the same number of tokens, which --sweep {name} "
            "would change: leave it out"
        )


def keep_tokens(cases: list[Case], configured: list[Arm]) -> None:
    """The settings without --across fix the tokens, so that adding a value changes no other."""
    originals = {arm.name: arm.cfg for arm in configured}
    for case in cases:
        for arm in case.arms:
            with errors_at(case.label):
                arm.cfg = with_tokens_of(originals[arm.name], arm.cfg, case.label)


def with_tokens_of(original: Config, cfg: Config, label: str) -> Config:
    tokens = original.max_iters * original.tokens_per_step
    exact_steps = tokens / cfg.tokens_per_step
    steps = max(1, round(exact_steps))
    rounding = steps / exact_steps - 1
    if abs(rounding) > MAX_ROUNDING:
        raise UserError(
            f"the {tokens:,} tokens of every run make {exact_steps:.3g} steps, and rounding "
            f"would change them by over {MAX_ROUNDING:.0%}. Leave out this value, or give a "
            f"--max_iters that is a multiple of {steps_that_divide(original, cfg)}"
        )
    if tokens % cfg.tokens_per_step:
        note(f"at {label}, {exact_steps:.2f} steps are rounded to {steps}: {rounding:+.1%} tokens")

    warmup = round(original.warmup_iters * steps / original.max_iters)
    if original.warmup_iters:
        warmup = max(1, warmup)
    return changed(cfg, {"max_iters": steps, "warmup_iters": warmup})


def steps_that_divide(original: Config, cfg: Config) -> int:
    """The fewest of the original's steps whose tokens make whole steps of the other's."""
    common = math.lcm(original.tokens_per_step, cfg.tokens_per_step)
    return common // original.tokens_per_step


def keep_unaffected_arms(cases: list[Case], configured: list[Arm]) -> None:
    """AdamW, say, is the same at every momentum, so its runs serve for all."""
    setting = cases[0].setting
    affected = [arm for arm in cases[0].arms if not arm.ignores(setting)]
    if not affected:
        raise UserError(f"--across {setting} would have no effect: no arm uses it")
    note_only_for(setting, affected)

    originals = {arm.name: arm.cfg for arm in configured}
    for case in cases:
        for arm in case.arms:
            if arm.ignores(setting):
                arm.cfg = originals[arm.name]


def refuse_same_runs(cases: list[Case], fingerprint: Callable[[Config], str]) -> None:
    """Two values can be written differently, be overridden, or give the same tokens."""
    setting = cases[0].setting

    def deciding(cfg: Config) -> SettingsDict:
        values = checks.with_widths(cfg).values
        if setting == "size":
            return {name: values.get(name) for name in WORK}
        return values | dict.fromkeys(DATA_SETTINGS, fingerprint(cfg))

    for one, other in combinations(cases, 2):
        if all(deciding(a.cfg) == deciding(b.cfg) for a, b in zip(one.arms, other.arms)):
            if setting == "size":
                raise UserError(
                    f"{one.label} and {other.label} give the same shape and steps, since config "
                    f"files and flags override a size: leave out those that set {', '.join(WORK)}"
                )
            raise UserError(f"{one.label} and {other.label} give the same runs: leave one out")
