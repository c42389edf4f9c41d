"""A comparison's runs. Each has a folder named by all that decides its result, so none is
trained twice and no stale one is reused."""

import gc
import json
import shutil
import tempfile
import time
from collections.abc import Callable
from contextlib import suppress
from dataclasses import asdict, replace
from pathlib import Path
from statistics import mean
from typing import Any

import torch
from tqdm import tqdm

from nanokimi import _HERE, _ROOT
from nanokimi.device import device_name, pick_device
from nanokimi.errors import Diverged
from nanokimi.files import file_hash, json_hash, write_json
from nanokimi.plugins import plugin_file
from nanokimi.run.report import read_metrics

TRAINING_CODE = {
    _ROOT: "train.py model.py optimizer.py data/batches.py",
    _HERE: "backend.py device.py kernel.py plugins.py run/run.py scale/*.py",
}
DIVERGENCE = (Diverged, torch.linalg.LinAlgError)  # a plug-in's SVD may meet the NaN first


class Trials:
    def __init__(self, folder: Path, train: Callable, fingerprint: Callable, metric: str) -> None:
        self.folder, self.train, self.fingerprint, self.metric = folder, train, fingerprint, metric
        patterns = [(root, x) for root, names in TRAINING_CODE.items() for x in names.split()]
        self.code = [file_hash(path) for root, x in patterns for path in sorted(root.glob(x))]
        self.done = self.planned = 0
        self.durations: list[float] = []
        self.warm: set[str] = set()

    def key(self, cfg: Any) -> str:
        plugin = plugin_file(cfg.optimizer)
        code = [self.code, plugin and file_hash(plugin), torch.__version__]
        shaping = asdict(replace(cfg, dataset="", out_dir="", checkpoint_interval=0))
        machine = device_name(pick_device(cfg.device))  # its seconds would not carry over
        return json_hash([shaping, self.fingerprint(cfg), code, machine])[:16]

    def run(self, label: str, cfg: Any, timed: bool = False) -> dict[str, Any]:
        """A run's last line of metrics, with its curve. One that diverged has no loss."""
        cfg = replace(cfg, quiet=True, sample_tokens=0, overwrite=False)
        cfg = replace(cfg, eval_interval=max(1, cfg.max_iters // 10) if timed else 0)
        folder, started = self.folder / "runs" / self.key(cfg), time.perf_counter()
        self.done += 1
        try:
            result, status = json.loads((folder / "result.json").read_bytes()), "reused"
        except (FileNotFoundError, ValueError):
            self.prepare(cfg, timed)
            how = "resume" if (folder / "config.json").exists() else "scratch"
            try:
                result = self.train(replace(cfg, out_dir=str(folder), init_from=how))
            except DIVERGENCE:
                result = {}
            result = dict(result, curve=[x for x in read_metrics(folder) if "val_loss" in x])
            write_json(folder / "result.json", result)
            self.durations.append(time.perf_counter() - started)
            left = mean(self.durations[-6:]) * (self.planned - self.done)
            status = f"{tqdm.format_interval(left)} left"
        shutil.rmtree(folder / "checkpoints", ignore_errors=True)
        loss = f"{result[self.metric]:.4f}" if self.metric in result else "diverged"
        print(f"[{self.done}/{self.planned}] {label}: {loss} ({status})", flush=True)
        return dict(result, loss=result.get(self.metric, torch.inf), run=f"runs/{folder.name}")

    def prepare(self, cfg: Any, timed: bool) -> None:
        """Start every timed run alike: with its kernels loaded and chosen, and the memory free."""
        brief = replace(cfg, max_iters=12, eval_interval=0, seed=0, learning_rate=1e-4)
        if cfg.compile:  # or the arms would use up torch's limit on recompiling
            torch.compiler.reset()
            self.warm.clear()
        if timed and repr(brief) not in self.warm:
            with tempfile.TemporaryDirectory() as scratch, suppress(*DIVERGENCE):
                self.train(replace(brief, out_dir=scratch))
        self.warm.add(repr(brief))  # a tuning run is a warm-up too
        gc.collect()
        torch.cuda.empty_cache()
