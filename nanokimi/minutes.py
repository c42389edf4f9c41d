"""--minutes: time a few steps, and choose the size and the steps that fill the time."""

import math
import time
from collections.abc import Callable
from typing import TYPE_CHECKING

from nanokimi import scale, small_text
from nanokimi.errors import UserError
from nanokimi.loader import top_level
from nanokimi.notes import muted, note
from nanokimi.run import Run, watch
from nanokimi.run.timing import EVALUATION_COST, time_steps
from nanokimi.settings import Config, sizes
from nanokimi.settings.sizes import SIZES
from nanokimi.small_text import FEWEST_STEPS

if TYPE_CHECKING:
    from data import Dataset

Train = Callable[[Config], dict]

MOST_MINUTES = 7 * 24 * 60
TIMED_STEPS = 5  # of each size, on the way to the right one
TIMED_FRACTION = 0.04  # of the time goes into timing that one again,
MOST_TIMED_SECONDS = 20  # up to this


def check(cfg: Config) -> None:
    if not 0 < cfg.minutes <= MOST_MINUTES:
        raise UserError(f"minutes must be from 0 to {MOST_MINUTES:,}, not {cfg.minutes:g}")
    if scale.under_torchrun():
        raise UserError("minutes times one process: under torchrun, give a size")
    if cfg.compile:
        note("minutes times the steps without compile, so the run may end earlier or later")


def choose(minutes: float, with_flags: Callable[..., Config], train: Train) -> dict[str, int]:
    """The flags that stand for the minutes. The time that choosing takes is part of them."""
    cfg = with_flags()
    data = prepare(cfg)
    deadline = time.monotonic() + 60 * minutes

    def steps_that_fit(cfg: Config, step_seconds: float) -> int:
        return steps_within(deadline - time.monotonic(), step_seconds, cfg, len(data.val))

    # Go up while there is time for over twice a size's steps: the next is four times the work.
    chosen = {} if cfg.size or has_its_shape(with_flags) else {"size": 1}
    cfg = with_flags(**chosen)
    step_seconds = time_steps(cfg, TIMED_STEPS, train).step
    while chosen and cfg.size < sizes.largest_for(len(data.train)):
        if steps_that_fit(cfg, step_seconds) < 2 * SIZES[cfg.size].max_iters:
            break
        try:
            larger = with_flags(size=cfg.size + 1)
            step_seconds = time_steps(larger, TIMED_STEPS, train).step
        except UserError as error:  # as when it does not fit in memory
            note(f"staying at size={cfg.size}, because of the next: {error}")
            break
        cfg = larger
        chosen = {"size": cfg.size}

    n_timed = int(min(MOST_TIMED_SECONDS, TIMED_FRACTION * 60 * minutes) / step_seconds)
    if n_timed > TIMED_STEPS:
        step_seconds = time_steps(cfg, n_timed, train).step
    steps = steps_that_fit(cfg, step_seconds)
    if steps < FEWEST_STEPS:
        raise UserError(
            f"minutes={minutes:g} leaves no time for {FEWEST_STEPS} steps of "
            f"{step_seconds:.2g} s and their evaluation: give more minutes"
        )
    most = small_text.most_steps(cfg, len(data.train))
    if most < steps and small_text.small_bytes(cfg):
        note(
            f"the text is too small to use {minutes:g} minutes: more than {most:,} steps would "
            "gain little or overfit, so the run ends early"
        )
        steps = most
    return chosen | {"max_iters": steps}


def prepare(cfg: Config) -> "Dataset":
    """Tokenize the text, off the clock, and meet now the errors that the run would meet."""
    data = top_level("data")
    with muted():  # the run will give the same notes
        world = scale.World(cfg.part(scale.Machine), cfg.seed, cfg.batch_size * cfg.block_size)
        run = Run(cfg, world)
    return data.dataset_for(cfg.part(data.DataSettings), run.vocabulary, run.trained_on)


def has_its_shape(with_flags: Callable[..., Config]) -> bool:
    """Whether the depth or the width is the same at any size, as when a config file sets it."""
    first = with_flags(size=1).values
    second = with_flags(size=2).values
    return any(first.get(name) == second.get(name) for name in ("n_layer", "n_embd"))


def steps_within(seconds: float, step_seconds: float, cfg: Config, n_val_tokens: int) -> int:
    """How many steps end within the time, with the evaluations on the way and at the end."""
    tokens_per_step = cfg.tokens_per_step

    def evaluation_in_steps(most_tokens: int) -> float:
        return EVALUATION_COST * min(n_val_tokens, most_tokens or math.inf) / tokens_per_step

    seconds *= 1 - watch.DRAWING_FRACTION
    steps = seconds / step_seconds - evaluation_in_steps(cfg.final_eval_tokens)
    if cfg.eval_interval:
        each = evaluation_in_steps(cfg.eval_tokens)
        steps -= each * (steps // (cfg.eval_interval + each))
    return int(steps)
