"""How long a run's steps take, from a short run of the real loop in a folder that is deleted."""

import tempfile
import time
from collections.abc import Callable
from dataclasses import dataclass
from pathlib import Path

from nanokimi.errors import Interrupted
from nanokimi.notes import muted
from nanokimi.run.metrics import read_metrics
from nanokimi.run.watch import unwatched
from nanokimi.settings import Config

COLD_STEPS = 2  # allocate memory and choose kernels, so they are not timed
EVALUATION_COST = 1 / 3  # of a token, against training on it: there is no backward pass


@dataclass
class Pace:
    step: float  # seconds
    overhead: float  # seconds to start, save and finish a run


def time_steps(cfg: Config, n_steps: int, train: Callable[[Config], dict]) -> Pace:
    with tempfile.TemporaryDirectory() as folder, muted(), unwatched():
        dry_run = cfg.replace(
            out_dir=folder,
            max_iters=COLD_STEPS + n_steps,
            warmup_iters=max(cfg.warmup_iters, 2 * (COLD_STEPS + n_steps)),
            log_interval=1,
            eval_interval=0,
            checkpoint_interval=0,
            eval_tokens=cfg.block_size,
            final_eval_tokens=cfg.block_size,
            compile=False,
            quiet=True,
        )
        started = time.perf_counter()
        try:
            train(dry_run)
        except Interrupted:
            raise KeyboardInterrupt("stopped while timing: no run has begun") from None
        elapsed = time.perf_counter() - started
        clock = [line["train_seconds"] for line in read_metrics(Path(folder))]
    step = (clock[-1] - clock[COLD_STEPS - 1]) / n_steps
    return Pace(step, overhead=elapsed - clock[-1])
