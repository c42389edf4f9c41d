"""A comparison's runs. Each has a folder named by all that decides its result, so none is
trained twice and no stale one is reused."""

import gc
import json
import math
import shutil
import tempfile
import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from pathlib import Path
from statistics import mean

import torch
from tqdm import tqdm

from nanokimi.comparison.arms import Arm, Record, candidates
from nanokimi.comparison.code import Code
from nanokimi.comparison.folder import claimed
from nanokimi.comparison.text import print_wrapped
from nanokimi.device import device_name, pick_device
from nanokimi.errors import Diverged, UserError
from nanokimi.files import json_hash, write_json
from nanokimi.run import checkpoint, updates
from nanokimi.run.metrics import read_metrics
from nanokimi.run.watch import unwatched
from nanokimi.settings import Config

DIVERGENCE = (Diverged, torch.linalg.LinAlgError)  # a plug-in's SVD may meet the NaN first
DATA_SETTINGS = (
    "dataset",
    "tokenizer",
    "vocab_size",
    "encoding",
    "text_field",
    "documents",
    "val_split",
)
CURVE_POINTS = 10  # evaluations in a run on a fresh seed


def data_settings(cfg: Config) -> tuple:
    """Runs that agree on these read the same tokens."""
    return tuple(getattr(cfg, name) for name in DATA_SETTINGS)


def as_trial(cfg: Config, timed: bool) -> Config:
    """The settings with which a comparison trains a run."""
    eval_interval = max(1, cfg.max_iters // CURVE_POINTS) if timed else 0
    if not timed:  # so that asking for it repeats no tuning
        cfg = cfg.replace(inspect_interval=0)
    return cfg.replace(eval_interval=eval_interval, quiet=True, sample_tokens=0, overwrite=False)


class Trials:
    def __init__(
        self,
        folder: Path,
        train: Callable[[Config], Record],
        fingerprint: Callable[[Config], str],
        metric: str,
        code: Code,
        fingerprints: dict[tuple, str],
    ) -> None:
        self.folder = folder
        self.train = unwatched()(train)  # drawing loss.png would take longer than a short run
        self.fingerprint = fingerprint
        self.metric = metric
        self.code = code
        self.fingerprints = fingerprints  # of the tokens as first read, by data_settings
        self.done = 0
        self.planned = 0
        self.durations: list[float] = []
        self.warm: set[str] = set()

    def restart_count(self) -> None:
        """For runs whose length the earlier ones say nothing about."""
        self.done = 0
        self.planned = 0
        self.durations = []

    def first_fingerprint(self, cfg: Config) -> str:
        if data_settings(cfg) not in self.fingerprints:
            self.fingerprints[data_settings(cfg)] = self.fingerprint(cfg)
        return self.fingerprints[data_settings(cfg)]

    def key(self, cfg: Config) -> str:
        settings = cfg.replace(dataset="", out_dir="", checkpoint_interval=0).values
        tokens = self.first_fingerprint(cfg)
        code = self.code.identity(cfg)
        machine = device_name(pick_device(cfg.device))  # its seconds would not carry over
        return json_hash([settings, tokens, code, torch.__version__, machine])[:16]

    def run(self, label: str, cfg: Config, timed: bool = False) -> Record:
        """A run's last line of metrics, with its curve. One that diverged has an infinite loss."""
        cfg = as_trial(cfg, timed)
        folder = self.folder / "runs" / self.key(cfg)
        self.done += 1

        with claimed(self.folder):
            result = read_result(folder)
            status = "reused"
            if result is None:
                started = time.perf_counter()
                result = self.train_in(folder, cfg, timed)
                write_json(folder / "result.json", result)
                self.durations.append(time.perf_counter() - started)
                seconds_left = mean(self.durations[-6:]) * (self.planned - self.done)
                status = f"{tqdm.format_interval(seconds_left)} left"
            shutil.rmtree(folder / "checkpoints", ignore_errors=True)

        result = self.with_loss(result, folder.name)
        outcome = "diverged" if result["loss"] == math.inf else f"{result['loss']:.4f}"
        print_wrapped(f"[{self.done}/{self.planned}] {label}: {outcome} ({status})", hanging=4)
        return result

    def with_loss(self, result: Record, key: str) -> Record:
        return dict(result, loss=result.get(self.metric, math.inf), run=f"runs/{key}")

    def train_in(self, folder: Path, cfg: Config, timed: bool) -> Record:
        self.refuse_edited_code(cfg)
        self.prepare(cfg, timed)
        if saved_fingerprint(folder) == self.first_fingerprint(cfg) and is_whole(folder):
            init_from = "resume"
        else:
            init_from = "scratch"
            if folder.exists():  # what a kill left, with nothing in it to continue from
                shutil.rmtree(folder)

        try:
            result = self.train(cfg.replace(out_dir=str(folder), init_from=init_from))
        except DIVERGENCE:
            result = {}
        except BaseException:
            if self.code.edited_file(cfg):  # the checkpoint may be the edited code's
                shutil.rmtree(folder, ignore_errors=True)
            raise

        try:
            self.refuse_edited_code(cfg)
            # The checkpoint says which tokens the run read, which saves hashing the text again.
            self.refuse_edited_text(cfg, saved_fingerprint(folder) or self.fingerprint(cfg))
        except UserError:
            shutil.rmtree(folder, ignore_errors=True)  # its name may promise what it is not
            raise
        curve = [line for line in read_metrics(folder) if "val_loss" in line]
        return dict(result, curve=curve) | spectrum_of(folder)

    def prepare(self, cfg: Config, timed: bool) -> None:
        """Start every timed run alike: with its kernels loaded and chosen, and the memory free."""
        warm_up = cfg.replace(max_iters=12, eval_interval=0, seed=0, learning_rate=1e-4)
        if cfg.compile:  # or the arms would use up torch's limit on recompiling
            torch.compiler.reset()
            self.warm.clear()
        if timed and repr(warm_up) not in self.warm:
            with tempfile.TemporaryDirectory() as scratch, suppress(*DIVERGENCE):
                self.train(warm_up.replace(out_dir=scratch))
        self.warm.add(repr(warm_up))  # a tuning run is a warm-up too
        gc.collect()
        torch.cuda.empty_cache()

    def refuse_edited_code(self, cfg: Config) -> None:
        edited = self.code.edited_file(cfg)
        if edited:
            raise changed_meanwhile(str(edited))

    def refuse_edited_text(self, cfg: Config, fingerprint: str) -> None:
        if fingerprint != self.first_fingerprint(cfg):
            raise changed_meanwhile(f"the text of dataset={cfg.dataset}")

    def check_one_text(self, cfgs: list[Config]) -> None:
        """Arms with different tokenizers read the text in turn, and an edit could fall between."""
        distinct = {data_settings(cfg): cfg for cfg in cfgs}
        if len(distinct) > 1:
            for cfg in distinct.values():
                self.refuse_edited_text(cfg, self.fingerprint(cfg))


@contextmanager
def working(runs: Trials, arms: list[Arm]) -> Iterator[None]:
    """Hold the folder while the arms train, and say how to go on after Ctrl-C."""
    with claimed(runs.folder):
        print_wrapped(f"comparing on {devices(arms)}, in {runs.folder}")
        try:
            yield
        except KeyboardInterrupt:
            raise KeyboardInterrupt("stopped. The same command continues from here") from None


def spectrum_of(folder: Path) -> Record:
    """Of the hidden matrices, over all steps that were recorded. Empty if none was."""
    lines = updates.read(folder)
    in_blocks = [line for line in lines if updates.block_of(line["name"])]
    return {"spectrum": updates.quartiles(in_blocks or lines)} if lines else {}


def devices(arms: list[Arm]) -> str:
    return " and ".join(sorted({device_name(pick_device(cfg.device)) for cfg in candidates(arms)}))


def changed_meanwhile(what: str) -> UserError:
    return UserError(
        f"{what} changed during the comparison, and one table must not mix the two versions. "
        "Run the same command again: it compares the new version or, if you undo the edit, "
        "continues from here"
    )


def read_result(folder: Path) -> Record | None:
    """None if the run has not finished, or its record is torn."""
    try:
        result = json.loads((folder / "result.json").read_bytes())
    except (FileNotFoundError, ValueError):
        return None
    return result if isinstance(result, dict) and "curve" in result else None


def saved_fingerprint(folder: Path) -> str | None:
    """That of the tokens on which a run's last checkpoint was trained, if it has one."""
    try:
        return checkpoint.find(folder).meta["data"]
    except UserError:
        return None


def is_whole(folder: Path) -> bool:
    """Whether a stopped run has all that it needs to go on."""
    try:
        json.loads((folder / "config.json").read_bytes())
        saved = checkpoint.find(folder)
        saved.tensors("model")  # which checks the files against their hashes
        saved.tensors("optimizer")
    except (UserError, OSError, ValueError):
        return False
    return any(line["step"] == 1 for line in read_metrics(folder))
