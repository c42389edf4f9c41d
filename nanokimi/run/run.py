"""A run's folder while it trains: the clock, the metrics, the saves, and stopping safely."""

import json
import math
import shlex
import signal
import sys
import threading
import time
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager, suppress
from dataclasses import asdict
from itertools import count
from pathlib import Path
from typing import Any

import torch
from filelock import FileLock, Timeout

from nanokimi import files
from nanokimi.checks import SHRINK
from nanokimi.device import synchronize
from nanokimi.errors import Diverged, Interrupted, UserError
from nanokimi.run import checkpoint, report, resume
from nanokimi.scale import launch

Metrics = dict[str, Any]
FILES = ("checkpoints", "metrics.jsonl", "loss.png", "config.json")


class Run:
    """Creating one only reads. Nothing is written until open(), and then, its own shard of a
    checkpoint aside, by rank 0 alone."""

    def __init__(self, cfg: Any, world: Any) -> None:
        self.cfg, self.world, self.writes = cfg, world, world.rank == 0
        self.speaks = self.writes and not cfg.quiet
        self.resuming = cfg.init_from == "resume"
        self.dir = checkpoint.find_run(cfg.out_dir) if cfg.out_dir or self.resuming else new_name()
        self.source, self.continues = resume.origin(cfg, self.dir)
        self.vocabulary = self.source.tokenizer if self.source else None
        self.refuse_to_overwrite()
        self.step, self.stop_asked, self.lines = 0, False, list[Metrics]()
        self.last: Metrics = {}
        self.state: Metrics = {  # saved with the weights
            "tokens": 0,
            "train_seconds": 0.0,
            "first_loss": None,
            "best": {"step": None, "val_loss": None},
        }

    def refuse_to_overwrite(self) -> None:
        taken = [name for name in FILES if (self.dir / name).exists()]
        if taken and not checkpoint.is_a_run(self.dir):
            raise UserError(f"{self.dir} has a {taken[0]} that is not a run's: use another out_dir")
        if taken and not (self.resuming or self.cfg.overwrite):
            raise UserError(
                f"{self.dir} already holds a run: continue it with --init_from=resume, "
                "replace it with --overwrite, or choose another --out_dir"
            )

    @contextmanager
    def open(self, model: Any, optimizer: Any, data: Any) -> Iterator[None]:
        self.model, self.optimizer, self.data = model, optimizer, data
        with ExitStack() as stack:
            stack.enter_context(self.explaining_failures())
            self.dir = self.world.first(lambda: self.claim_folder(stack))
            self.world.agree({"their text": data.fingerprint})
            self.world.each(self.restore)
            self.world.publish(model.parameters())
            self.settings = self.world.first(self.write_settings)
            self.world.each(self.find_folder)
            if self.speaks:
                report.print_header(self, model, optimizer, data)
            self.progress = stack.enter_context(report.Progress(self))
            stack.enter_context(self.catching_signals())
            self.started = time.perf_counter()
            yield

    def claim_folder(self, stack: ExitStack) -> Path:
        while not (self.cfg.out_dir or self.resuming):
            with suppress(FileExistsError):  # another run took the name meanwhile
                self.dir = new_name()
                self.dir.mkdir(parents=True)
                break
        self.dir.mkdir(parents=True, exist_ok=True)
        try:
            stack.enter_context(FileLock(self.dir / ".lock", timeout=0))
        except Timeout:
            raise UserError(f"another process is training in {self.dir}") from None
        self.refuse_to_overwrite()
        if not self.resuming:
            checkpoint.drop(self.dir, keep=())
        return self.dir

    def find_folder(self) -> None:
        if not (self.dir / "config.json").exists():
            raise UserError(
                f"rank {self.world.rank} cannot see {self.dir}: "
                "choose an --out_dir on a file system that all nodes share"
            )

    def restore(self) -> None:
        if not self.source:
            return
        meta = self.source.meta
        if self.continues and meta["data"] != self.data.fingerprint:
            raise UserError(
                f"the text of dataset={self.cfg.dataset} is not the one that {self.dir} was "
                f"trained on. Give that one, or start from its weights with --init_from={self.dir}"
            )
        with self.source.reading():
            self.source.restore_weights(self.model, self.world)
            if self.continues:
                self.source.restore_optimizer(self.model, self.optimizer, self.world)
                if meta["scaler"]:
                    self.world.scaler.load_state_dict(meta["scaler"])
                self.step, self.state = meta["step"], {key: meta[key] for key in self.state}
                # Later lines, written after the save, will be written again.
                self.lines = [x for x in report.read_metrics(self.dir) if x["step"] <= self.step]

    def write_settings(self) -> dict[str, Any]:
        settings = asdict(self.cfg) | {"out_dir": str(self.dir)}
        if self.resuming:  # keep where its weights first came from
            settings["init_from"] = resume.saved_settings(self.dir)["init_from"]
        files.write_json(self.dir / "config.json", settings)
        text = "".join(json.dumps(line) + "\n" for line in self.lines)
        files.write_text(self.dir / "metrics.jsonl", text)
        return settings

    def is_due(self, step: int, interval: int) -> bool:
        """The last step never is: finish() evaluates, logs and saves it."""
        return interval > 0 and step % interval == 0 and step < self.cfg.max_iters

    @contextmanager
    def off_the_clock(self) -> Iterator[None]:
        synchronize(self.world.device)
        self.state["train_seconds"] += time.perf_counter() - self.started
        yield
        self.started = time.perf_counter()

    def record(self, step: int, metrics: Metrics) -> None:
        cfg, stop = self.cfg, self.world.any(self.stop_asked) and step < self.cfg.max_iters
        self.step = step
        self.state["tokens"] += cfg.batch_size * cfg.gradient_accumulation_steps * cfg.block_size
        self.progress.update()
        log = (
            step == 1 < cfg.max_iters
            or "val_loss" in metrics
            or self.is_due(step, cfg.log_interval)
        )
        save = stop or self.is_due(step, cfg.checkpoint_interval)
        if log or save or step == cfg.max_iters:
            with self.off_the_clock():
                self.last = self.read(metrics)
                if (log and self.log(self.last)) or save:
                    self.save()
        if stop:
            raise Interrupted(f"saved step {step}. To continue:\n{self.resume_command()}")

    def finish(self, evaluation: Metrics) -> Metrics:
        if not (self.continues and self.source and self.source.step == self.step):
            bytes_held = max(self.world.each(lambda: report.state_bytes(self.optimizer)))
            self.log(self.read(self.last | evaluation | {"optimizer_bytes": bytes_held}))
            self.save()
        self.progress.close()
        result = self.lines[-1] if self.lines else self.read(evaluation)
        if self.writes:
            report.plot_loss(self.lines, self.dir / "loss.png")
        if self.speaks:
            report.print_summary(self, result)
        return result

    def read(self, metrics: Metrics) -> Metrics:
        """Bring the values to the host, and stop if they show that training has blown up."""
        line = {"step": self.step, **{key: self.state[key] for key in ("tokens", "train_seconds")}}
        line |= {key: x.tolist() if torch.is_tensor(x) else x for key, x in metrics.items()}
        if self.state["first_loss"] is None:
            self.state["first_loss"] = line.get("loss", line.get("val_loss"))
        limit = 3 * max(1, math.log(self.data.tokenizer.vocab_size), self.state["first_loss"])
        for name in ("loss", "val_loss"):
            if not line.get(name, 0) < limit:
                raise self.diverged(f"{name} is {line[name]:.4g}")
        # JSON has no infinity, which the gradient norm can be for a step under fp16.
        return {
            k: None if isinstance(x, float) and not math.isfinite(x) else x for k, x in line.items()
        }

    def log(self, line: Metrics) -> bool:
        """Append a line. True if it is the best evaluation so far."""
        self.lines.append(line)
        if self.writes:
            with (self.dir / "metrics.jsonl").open("a", encoding="utf-8") as file:
                file.write(json.dumps(line) + "\n")
        try:
            self.progress.show(line)
        except OSError:  # the reader of our output is gone, as when Ctrl-C ends `train.py | tee`
            self.stop_asked = True
        best = self.state["best"]["val_loss"]
        is_best = "val_loss" in line and (best is None or line["val_loss"] < best)
        if is_best:
            self.state["best"] = {"step": self.step, "val_loss": line["val_loss"]}
        return is_best

    def save(self) -> None:
        held = map(self.world.held, self.model.parameters())
        if self.world.any(not all(weights.isfinite().all() for weights in held)):
            raise self.diverged("the weights are not finite")
        self.world.first(lambda: files.flush(self.dir / "metrics.jsonl"))
        meta = dict(step=self.step, **self.state, settings=self.settings)
        meta |= dict(model=asdict(self.model.config), tokenizer=self.data.tokenizer.to_dict())
        meta |= dict(data=self.data.fingerprint, scaler=self.world.scaler.state_dict())
        checkpoint.save(self.dir, meta, self.model, self.optimizer, self.world)

    def diverged(self, sign: str) -> Diverged:
        saved = checkpoint.steps(self.dir)
        kept = f" The last good checkpoint is {saved[max(saved)]}." if saved else ""
        return Diverged(
            f"training diverged: {sign} at step {self.step}. "
            f"Try a learning_rate below {self.cfg.learning_rate:g}.{kept}"
        )

    def resume_command(self) -> str:
        launched = getattr(sys.modules["__main__"].__spec__, "name", "") == "train"
        script = sys.argv[0] if sys.argv[0].endswith("train.py") else "train.py"
        program = ["nanokimi", "train"] if launched else ["python", script]
        if launch.under_torchrun():
            program = [*launch.torchrun_command(), *(["-m", *program] if launched else [script])]
        plugin = [f"--optimizer={self.cfg.optimizer}"] if self.cfg.optimizer.endswith(".py") else []
        return shlex.join([*program, "--init_from=resume", f"--out_dir={self.dir}", *plugin])

    @contextmanager
    def catching_signals(self) -> Iterator[None]:
        """Let the step finish, so that what is saved is whole. A second Ctrl-C does not wait."""

        def ask_to_stop(number: int, frame: Any) -> None:
            if self.stop_asked and number == signal.SIGINT:
                raise Interrupted(
                    f"stopped. To continue from the last save:\n{self.resume_command()}"
                )
            self.stop_asked = True

        with ExitStack() as stack:
            if threading.current_thread() is threading.main_thread():
                for number in stop_signals():
                    stack.callback(signal.signal, number, signal.signal(number, ask_to_stop))
            yield
        if self.stop_asked:  # too late to stop this run, but its caller may have more planned
            raise Interrupted(f"stopped, with {self.dir} finished and saved")

    @contextmanager
    def explaining_failures(self) -> Iterator[None]:
        try:
            yield
        except RuntimeError as error:
            if "out of memory" in str(error) or "can't allocate memory" in str(error):
                raise UserError(f"out of memory on the {self.world.device}: {SHRINK}") from None
            if "compiler" in str(error).lower():
                reason = str(error).strip().splitlines()[0]
                raise UserError(
                    f"{reason}\nUse --compile=false --ns_backend=torch instead"
                ) from None
            raise


def stop_signals() -> list[signal.Signals]:
    """With a closed terminal's, where there is one and nohup has not turned it off."""
    hang_up = getattr(signal, "SIGHUP", None)
    heeded = [hang_up] if hang_up and signal.getsignal(hang_up) != signal.SIG_IGN else []
    return [signal.SIGINT, signal.SIGTERM, *heeded]


def new_name() -> Path:
    stamp = time.strftime("%Y-%m-%d-%H%M%S")
    names = (Path("out", stamp + (f"-{i}" if i else "")) for i in count())
    return next(name for name in names if not name.exists())
