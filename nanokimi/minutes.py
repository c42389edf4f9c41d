"""--minutes: time a few steps, and choose the size and the steps that fill the time."""

import math
import statistics
import tempfile
import time
from collections.abc import Callable
from itertools import pairwise
from pathlib import Path
from typing import TYPE_CHECKING

from nanokimi import scale
from nanokimi.errors import Interrupted, UserError
from nanokimi.loader import top_level
from nanokimi.notes import muted, note
from nanokimi.run import Run, watch
from nanokimi.run.metrics import read_metrics
from nanokimi.settings import Config, sizes
from nanokimi.settings.sizes import FEWEST_STEPS, SIZES

if TYPE_CHECKING:
    from data import Dataset

Train = Callable[[Config], dict]

MOST_MINUTES = 7 * 24 * 60
TIMED_STEPS = 5  # of each size, on the way to the right one
TIMED_FRACTION = 0.04  # of the time goes into timing that one again,
MOST_TIMED_SECONDS = 5  # up to this
EVALUATION_COST = 1 / 3  # of a token, against training on it: there is no backward pass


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
        return steps_in(deadline - time.monotonic(), step_seconds, cfg, len(data.val))

    # Go up while there is time for over twice a size's steps: the next is four times the work.
    is_shaped = cfg.size or sizes.is_speedrun(cfg.values) or has_its_shape(with_flags)
    chosen = {} if is_shaped else {"size": 1}
    cfg = with_flags(**chosen)
    step_seconds = median_step(cfg, TIMED_STEPS, train)
    while chosen and cfg.size < sizes.largest_for(len(data.train)):
        if steps_that_fit(cfg, step_seconds) < 2 * SIZES[cfg.size].max_iters:
            break
        try:
            larger = with_flags(size=cfg.size + 1)
            step_seconds = median_step(larger, TIMED_STEPS, train)
        except UserError as error:  # as when it does not fit in memory
            note(f"staying at size={cfg.size}, because of the next: {error}")
            break
        cfg = larger
        chosen = {"size": cfg.size}

    n_timed = int(min(MOST_TIMED_SECONDS, TIMED_FRACTION * 60 * minutes) / step_seconds)
    if n_timed > TIMED_STEPS:
        step_seconds = median_step(cfg, n_timed, train)
    steps = steps_that_fit(cfg, step_seconds)
    if steps < FEWEST_STEPS:
        raise UserError(
            f"minutes={minutes:g} leaves no time for {FEWEST_STEPS} steps of "
            f"{step_seconds:.2g} s and their evaluation: give more minutes"
        )
    most = sizes.steps_within(steps, cfg.values, len(data.train))
    if most < 0.75 * steps:
        note(
            f"the text is too small to use {minutes:g} minutes: more than {most:,} steps would "
            "gain little or overfit, so the run ends early"
        )
    return chosen | {"max_iters": most}


def median_step(cfg: Config, n_steps: int, train: Train) -> float:
    """In seconds, from a short run of the real loop in a folder that is then deleted."""
    with tempfile.TemporaryDirectory() as folder, muted(), watch.unwatched():
        short_run = cfg.replace(
            out_dir=folder,
            max_iters=1 + n_steps,
            warmup_iters=max(cfg.warmup_iters, 2 * n_steps),
            log_interval=1,
            eval_interval=0,
            checkpoint_interval=0,
            eval_tokens=cfg.block_size,
            final_eval_tokens=cfg.block_size,
            compile=False,
            quiet=True,
        )
        try:
            train(short_run)
        except Interrupted:
            raise KeyboardInterrupt("stopped while timing: no run has begun") from None
        clock = [line["train_seconds"] for line in read_metrics(Path(folder)) if line["step"]]
    return statistics.median(after - before for before, after in pairwise(clock))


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


def steps_in(seconds: float, step_seconds: float, cfg: Config, n_val_tokens: int) -> int:
    """How many steps end within the time, with the evaluations on the way and at the end."""
    tokens_per_step = cfg.tokens_per_step

    def evaluation_in_steps(most_tokens: int) -> float:
        n_scored = min(n_val_tokens, most_tokens or math.inf)
        n_read = 2 * n_scored if cfg.eval_overlap else n_scored
        return EVALUATION_COST * n_read / tokens_per_step

    seconds *= 1 - watch.DRAWING_FRACTION
    steps = seconds / step_seconds - evaluation_in_steps(cfg.final_eval_tokens)
    if cfg.eval_interval:
        each = evaluation_in_steps(cfg.eval_tokens)
        steps -= each * (steps // (cfg.eval_interval + each))
    return int(steps)
