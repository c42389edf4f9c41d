"""A run while it trains: the clock, the log, the saves, and stopping safely."""

import math
import signal
import time
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager, nullcontext
from copy import deepcopy
from dataclasses import asdict
from pathlib import Path
from types import FrameType
from typing import TYPE_CHECKING

import numpy as np
import torch
import torch.nn.functional as F
from filelock import Timeout
from torch import nn

from nanokimi import files, scale
from nanokimi.device import explaining_failures, synchronize
from nanokimi.errors import Diverged, Interrupted, UserError
from nanokimi.loader import ROOT
from nanokimi.notes import note
from nanokimi.plugins import models
from nanokimi.run import (
    changes,
    checkpoint,
    code,
    diagnosis,
    extras,
    folder,
    groups,
    metrics,
    optimizer_probe,
    probe,
    report,
    resume,
    signals,
    updates,
)
from nanokimi.run import state as saved_state
from nanokimi.run.metrics import Metrics
from nanokimi.run.modes import Modes
from nanokimi.run.warm_up import warm_up
from nanokimi.run.watch import Watch
from nanokimi.scale.packing import Tensors
from nanokimi.scale.snapshot import on_host
from nanokimi.settings import Config, checks

if TYPE_CHECKING:
    from data import Dataset

# As multiples of the first loss, or of a uniform guess's. Weights are saved only well short of
# divergence, so that a run can recover from any checkpoint.
DIVERGED_LOSS = 3
UNSOUND_LOSS = 2


class Run:
    """Creating one only reads. Nothing is written until open(), and then, its own shard of a
    checkpoint aside, by rank 0 alone."""

    def __init__(
        self, cfg: Config, world: scale.World, script: str | Path = ROOT / "train.py"
    ) -> None:
        cfg = checks.with_widths(cfg)
        models.trust(cfg.model)
        # The text may lie elsewhere, if it is the same text. The world has checked the other two.
        world.agree(
            {n: x for n, x in cfg.values.items() if n not in ("dataset", "device", "dtype")}
        )
        self.cfg = cfg
        self.world = world
        self.verbose = world.rank == 0 and not cfg.quiet
        self.script = Path(script).resolve()
        self.sources = code.read_sources(cfg, self.script)  # now, before they can be edited

        self.resuming = cfg.init_from == "resume"
        self.is_named = bool(cfg.out_dir) or self.resuming
        self.dir = folder.find_run(cfg.out_dir) if self.is_named else folder.new_name()
        self.source, self.continues = resume.origin(cfg, self.dir)
        self.check_folder()

        self.step = 0
        self.stop_asked = False
        self.is_saved_at_end = False
        self.has_restored_extras = False
        self.has_new_model_code = False
        self.standing: dict = {  # saved with the weights
            "tokens": 0,
            "train_seconds": 0.0,
            "first_loss": None,
            "best": {"step": None, "val_loss": None},
            "last_line": {},  # the latest step's metrics
        }

    @property
    def vocabulary(self) -> dict | None:
        """The tokenizer to use, if an earlier run decides it."""
        return self.source.tokenizer if self.source else None

    @property
    def trained_on(self) -> str | None:
        """The fingerprint of the tokens that a resumed run must go on with."""
        return self.source.meta["data"] if self.source and self.continues else None

    # Starting

    def check_folder(self) -> bool:
        """True if this run is to replace another."""
        cfg = self.cfg
        replaces = folder.check_writable(self.dir, self.resuming, cfg.overwrite)
        if replaces:
            inputs = [Path(cfg.dataset).expanduser()]
            inputs += [path for _, path in code.named_files(cfg, self.script)]
            inputs += [self.source.path] if self.source else []
            folder.check_inputs_survive(self.dir, inputs)
        return replaces

    def check_fit(self, data: "Dataset") -> None:
        vocab_size = data.tokenizer.vocab_size
        checks.check_fit(self.cfg, len(data.train), len(data.val), vocab_size, self.world)

    @contextmanager
    def open(
        self,
        state: dict,
        product: nn.Module,
        data: "Dataset",
        validate: Callable[[int], Metrics],
    ) -> Iterator[None]:
        """`product` is the model, or a copy in `state`. `validate` scores it on so many tokens."""
        self.validate = validate
        self.state = state
        self.product = product
        self.model = model = state["model"]
        self.optimizer = optimizer = state["optimizer"]
        self.data = data
        self.modes = Modes(model, optimizer, self.world)
        world = self.world
        with ExitStack() as stack:
            stack.enter_context(explaining_failures(world.device, checks.SHRINK))
            world.agree({"their text": data.fingerprint})
            world.first(self.check_repeatable)
            world.first(self.check_causal)
            self.optimizer_probe = world.first(lambda: optimizer_probe.movements(self.cfg.values))
            if self.source:
                self.has_new_model_code = world.first(self.check_source)
                world.each(self.restore)
            if not self.continues:
                self.modes.train()
            world.publish(model.parameters())
            if self.source and product is not model and not self.has_restored_extras:
                product.load_state_dict(model.state_dict())
            if 0 < self.step == self.cfg.max_iters:  # only the final evaluation is left
                self.modes.eval()

            self.sources = code.read_sources(self.cfg, self.script)  # with any later imports
            self.groups = groups.describe(model, optimizer, world, self.cfg.optimizer)

            # `files` is where this run writes: its folder, or until its first save, one inside.
            self.dir, self.files = world.first(lambda: self.claim_folder(stack))
            self.settings, self.code_folder = world.first(self.write_settings)
            world.each(self.check_folder_is_shared)

            if self.verbose:
                origin = f", from {self.source.path}" if self.source else ""
                report.print_header(self.cfg, f"{self.dir}{origin}", world, data, self.groups)
                checks.note_idle_settings(self.cfg, model, world.size)
            world.first(lambda: diagnosis.check_validation(data))
            progress = report.Progress(self.step, self.cfg.max_iters, self.verbose)
            self.progress = stack.enter_context(progress)
            self.watch = Watch(self.dir, self.cfg.tensorboard)
            stack.callback(self.watch.close)
            self.recorder = updates.Recorder(model, world, self.cfg.inspect_interval)
            with signals.handled_by(self.on_signal):
                self.started = time.perf_counter()
                is_first_start = self.step == 0 and self.cfg.max_iters > 0
                if is_first_start and self.source and not self.continues:
                    self.keep_starting_weights()
                if is_first_start and hasattr(model, "before_training"):
                    model.before_training(data.train)  # type: ignore[operator]
                if self.recorder.has_work(self.step):
                    with self.clock_stopped():
                        self.recorder.after(self.step, self.files)
                if self.step < self.cfg.max_iters:
                    warm_up(world, self.cfg.values, self.clock_stopped)
                yield
        if self.stop_asked:  # too late to stop this run, but its caller may have more planned
            raise Interrupted(f"stopped, with {self.dir} finished and saved")

    def keep_starting_weights(self) -> None:
        """They are the first candidate for the best, so that fine-tuning never ends worse."""
        with self.clock_stopped():
            line = self.read(self.validate(self.cfg.eval_tokens))
            self.update_best(line, self.cfg.eval_tokens)
            self.log(line)
            self.save()

    def check_repeatable(self) -> None:
        """A checkpoint is of no use unless the model can be built again around its weights."""
        if self.cfg.model not in models.shipped():
            changes.check_repeatable(self.cfg.model, models.config_values(self.model))

    def check_causal(self) -> None:
        model = self.cpu_copy(models.config_values(self.model))
        diagnosis.check_causal(model, self.data.tokenizer.vocab_size, self.cfg.block_size)

    def check_source(self) -> bool:
        """The code must be that which the earlier run knew. True if the model's is not."""
        assert self.source
        source = self.source
        cfg = self.cfg
        if self.continues:
            lost = [name for name, _ in source.meta.get("state", []) if name not in self.state]
            if lost:
                changes.stop(changes.lost_state_message(source, lost), cfg.accept_code_change)
            if optimizer_probe.has_changed(
                source.meta.get("optimizer_probe"), self.optimizer_probe
            ):
                changes.stop(changes.optimizer_message(source), cfg.accept_code_change)
        if not source.probe:
            return False

        # The settings may have changed on purpose, so the probe gets the saved ones.
        model = self.cpu_copy(source.model_config)
        weights = source.weights()
        fits = changes.shapes_of(weights) == changes.shapes_of(model.state_dict())
        if fits or self.continues:
            changes.load_weights(source, model, weights)
            if not changes.has_changed(source, model):
                return False
        if self.continues or source.settings.get("model", "k2") == cfg.model:
            changes.stop(changes.change_message(source, cfg.model), cfg.accept_code_change)
        elif fits:  # or else restore() lists what does not fit
            note(f"with these weights, model={cfg.model} gives other logits than {source.run}")
        return True

    def cpu_copy(self, model_config: dict) -> nn.Module:
        """A plain model on the CPU to try saved weights in, whatever was done to the real one."""
        if self.world.skeleton is not None and model_config == models.config_values(self.model):
            return deepcopy(self.world.skeleton)
        return changes.rebuild(self.cfg.model, model_config, self.cfg.seed)

    def restore(self) -> None:
        assert self.source
        source = self.source
        world = self.world
        weights = source.tensors("model", world.rank, world.size)
        shapes = {name: weights.shape(name) for name in weights.files}
        if self.continues:
            changes.check_shapes(source, self.model, shapes)
        fitting = changes.fitting_weights(source, self.model, shapes, speak=world.rank == 0)
        saved_state.restore_weights(weights, self.model, world, names=fitting)
        changed = changes.changed_settings(source, self.model, ignored=("block_size", "dropout"))
        if changed and world.rank == 0:
            note(f"going on from {source.path} with {changed}")
        if not self.continues:
            return
        moments = source.tensors("optimizer", world.rank, world.size)
        packed = source.meta["optimizer"]
        self.modes.train()  # the mode in which its state was saved
        saved_state.restore_optimizer(moments, packed, self.model, self.optimizer, world)
        saved_state.restore_training_weights(moments, self.model, world)
        items = source.meta.get("state", [])
        extras.restore(self.state, items, moments, world.device)
        self.has_restored_extras = {name for name, _ in items} >= set(extras.names_in(self.state))
        if source.meta["scaler"]:
            world.scaler.load_state_dict(source.meta["scaler"])
        self.step = source.step
        self.is_saved_at_end = self.step == self.cfg.max_iters
        self.standing = {key: source.meta.get(key, empty) for key, empty in self.standing.items()}
        is_from_the_end = self.standing["best"]["step"] == source.settings["max_iters"]
        scored_on = source.settings["final_eval_tokens" if is_from_the_end else "eval_tokens"]
        self.standing["best"] = {"tokens": scored_on} | self.standing[
            "best"
        ]  # older runs kept none
        if self.has_new_model_code:  # the earlier weights were judged as another model
            self.standing["best"] = {"step": None, "val_loss": None}

    def claim_folder(self, stack: ExitStack) -> tuple[Path, Path]:
        self.dir = self.dir if self.is_named else folder.make_new()
        self.dir.mkdir(parents=True, exist_ok=True)
        try:
            stack.enter_context(folder.lock(self.dir))
        except Timeout:
            raise UserError(f"another process is training in {self.dir}") from None
        if self.resuming and max(folder.steps(self.dir), default=0) != self.step:
            raise UserError(f"another process has trained in {self.dir}: run the command again")
        if self.check_folder():
            return self.dir, stack.enter_context(folder.staging(self.dir))
        return self.dir, self.dir

    def write_settings(self) -> tuple[dict, str]:
        settings = self.cfg.values | {"out_dir": str(self.dir)}
        if self.resuming:  # keep where its weights first came from
            settings["init_from"] = resume.saved_settings(self.dir)["init_from"]
        files.write_json(self.files / "config.json", settings)
        files.write_json(self.files / groups.FILE, self.groups)
        metrics.rewind(self.files, self.step if self.continues else -1)
        updates.rewind(self.files, self.step)
        name = code.folder_name(self.dir, self.sources, replacing=self.files != self.dir)
        code.write(self.files / name, self.sources)
        return settings, name

    def check_folder_is_shared(self) -> None:
        if not (self.files / "config.json").exists():
            raise UserError(
                f"rank {self.world.rank} cannot see {self.dir}: "
                "choose an --out_dir on a file system that all nodes share"
            )

    # Each step

    def is_due(self, step: int, interval: int) -> bool:
        """The last step never is: finish() logs it, with the final evaluation."""
        return interval > 0 and step % interval == 0 and step < self.cfg.max_iters

    @contextmanager
    def off_the_clock(self) -> Iterator[None]:
        """For an evaluation: the clock stops, and the model has the weights to evaluate."""
        with self.clock_stopped(), self.modes.eval_weights():
            yield

    @contextmanager
    def clock_stopped(self) -> Iterator[None]:
        synchronize(self.world.device)
        self.standing["train_seconds"] += time.perf_counter() - self.started
        yield
        self.started = time.perf_counter()

    def record(self, step: int, n_tokens: int, values: Metrics) -> None:
        """Log and save when due. Stop if training has diverged, or if the user has asked."""
        cfg = self.cfg
        self.step = step
        self.standing["tokens"] += n_tokens
        self.progress.update()
        if step == 1:  # state that no checkpoint can hold is refused now, and not at the first save
            self.world.each(self.check_savable)
        if self.recorder.has_work(step):
            with self.clock_stopped():
                self.recorder.after(step, self.files)

        is_last = step == cfg.max_iters
        must_stop = self.world.any(self.stop_asked)
        must_save = is_last or must_stop or self.is_due(step, cfg.checkpoint_interval)
        must_log = step == 1 or "val_loss" in values or self.is_due(step, cfg.log_interval)
        if must_log or must_save:
            with self.clock_stopped():
                line = self.read(values)
                self.standing["last_line"] = line
                is_best = self.update_best(line, cfg.eval_tokens)
                if must_log and not is_last:
                    self.log(line)
                if must_save or is_best:
                    self.save()
                if must_save and not is_last and "val_loss" not in line:
                    self.judge_latest()
        if is_last:
            self.modes.eval()  # for the final evaluation
        self.is_saved_at_end = is_last
        if must_stop:
            raise self.interrupted(f"saved step {step}. To continue")

    def check_savable(self) -> None:
        saved_state.own_optimizer_state(self.model, self.optimizer, self.world)
        extras.packed(self.state)

    def read(self, values: Metrics) -> Metrics:
        """Bring the values to the host, and stop if they show that training has blown up."""
        line = {"step": self.step, "tokens": self.standing["tokens"]}
        line["train_seconds"] = self.standing["train_seconds"]
        for name, value in metrics.as_python(values).items():
            line.setdefault(name, value)  # those three are never replaced
        if self.standing["first_loss"] is None:
            self.standing["first_loss"] = line.get("loss")
        limits = {"loss": DIVERGED_LOSS * self.starting_loss(), "val_loss": math.inf}
        for name, limit in limits.items():
            if not line.get(name, 0) < limit:
                raise self.diverged(f"{name} is {line[name]:.4g}")
        return metrics.finite(line)

    def starting_loss(self) -> float:
        return max(1, math.log(self.data.tokenizer.vocab_size), self.standing["first_loss"] or 0)

    def update_best(self, line: Metrics, max_tokens: int) -> bool:
        """`line` may hold an evaluation of max_tokens. The first one fixes the tokens for all."""
        if "val_loss" not in line:
            return False
        best = self.standing["best"]
        is_first = best["step"] is None
        tokens = max_tokens if is_first else best["tokens"]
        is_comparable = self.n_scored(tokens) == self.n_scored(max_tokens)
        val_loss = line["val_loss"] if is_comparable else self.score(tokens)
        is_best = is_first or val_loss < best["val_loss"]
        if is_best:
            self.standing["best"] = {"step": self.step, "val_loss": val_loss, "tokens": tokens}
        return is_best

    def judge_latest(self) -> None:
        """A run may end at a save between evaluations. If it goes on, this one is forgotten."""
        best = self.standing["best"]
        if best["step"] is not None and self.score(best["tokens"]) < best["val_loss"]:
            self.world.first(lambda: checkpoint.amend(self.dir, beats_best=True))

    def score(self, max_tokens: int) -> float:
        is_training = self.step < self.cfg.max_iters
        with self.modes.eval_weights() if is_training else nullcontext():
            return self.validate(max_tokens)["val_loss"]

    def n_scored(self, max_tokens: int) -> float:
        return min(len(self.data.val), max_tokens or math.inf)

    def log(self, line: Metrics) -> None:
        if self.world.rank == 0:
            metrics.append(self.files, line)
            if self.files == self.dir:  # until then, the folder shows the earlier run
                self.watch.update(line)
        try:
            self.progress.show(line)
        except OSError:  # the reader of our output is gone, as when Ctrl-C ends `train.py | tee`
            self.stop_asked = True

    # Saving and ending

    def save(self) -> None:
        world = self.world
        held = map(world.held, self.model.parameters())
        if world.any(not all(weights.isfinite().all() for weights in held)):
            raise self.diverged("the weights are not finite")
        world.first(lambda: files.flush(self.files / "metrics.jsonl"))
        extra_tensors, extra_items = extras.packed(self.state)
        meta = dict(
            step=self.step,
            **self.standing,
            settings=self.settings,
            model=models.config_values(self.model),
            literals=checkpoint.literals(self.cfg.values),
            dataset_path=self.data.path,
            code=self.code_folder,
            model_file=next(iter(self.sources)),
            tokenizer=self.data.tokenizer.to_dict(),
            data=self.data.fingerprint,
            n_documents=self.data.text.n_documents if self.data.text else 0,
            is_list=self.data.is_list,
            has_line_ends=self.data.text.has_line_ends if self.data.text else True,
            state=extra_items,
            optimizer_probe=self.optimizer_probe,
            scaler=world.scaler.state_dict(),
        )
        checkpoint.save(
            self.files,
            meta,
            self.model,
            self.optimizer,
            world,
            self.examine,
            self.eval_weights(),
            extra_tensors,
        )
        has_trained = self.step > 0 or self.cfg.max_iters == 0
        if self.files != self.dir and has_trained:
            world.first(lambda: folder.replace_run(self.dir))
            self.files = self.dir

    def eval_weights(self) -> Tensors | None:
        """This rank's part of them, if they are not the weights that are being trained."""
        if self.product is not self.model:
            weights = self.product.state_dict() if self.world.rank == 0 else {}
            return {
                name: on_host(x.float() if x.is_floating_point() else x)
                for name, x in weights.items()
            }
        if not self.modes.parts or self.step == 0:
            return None
        with self.modes.eval_weights():
            weights = saved_state.own_weights(self.model, self.world)
            return {name: on_host(value) for name, value in weights.items()}

    def examine(self, weights: Tensors) -> dict:
        """Run the saved weights. The step's own loss is from before its update, so cannot tell."""
        model = self.cpu_copy(models.config_values(self.model))
        model.load_state_dict(weights, assign=True)
        length = min(64, self.cfg.block_size)
        starts = np.linspace(0, len(self.data.train) - length - 1, 8).astype(np.int64)
        rows = torch.tensor(self.data.train[starts[:, None] + np.arange(length + 1)].astype(int))
        loss = F.cross_entropy(probe.logits_of(model, rows[:, :-1]).mT, rows[:, 1:])
        if self.step and not loss < UNSOUND_LOSS * self.starting_loss():
            raise self.diverged(f"the updated weights have a loss of {loss:.4g}")

        tokens = probe.fixed_tokens(self.data.tokenizer.vocab_size, self.cfg.block_size)
        logits = probe.logits_of(model, torch.tensor([tokens]))[0]
        return {"probe": asdict(probe.of_logits(tokens, logits))}

    def finish(self, evaluation: Metrics) -> Metrics:
        """Log the last step with its evaluation, unless an earlier start has. Returns that line."""
        world = self.world
        logged = world.first(lambda: metrics.read_metrics(self.files))
        baseline = world.first(self.data.baseline)
        if logged and logged[-1]["step"] == self.step and metrics.is_final(logged[-1]):
            line = logged[-1]
        else:
            bytes_held = max(world.each(lambda: report.state_bytes(self.optimizer)))
            ending = {"baseline_bpb": baseline.bits_per_byte, "optimizer_bytes": bytes_held}
            line = self.read(self.standing["last_line"] | evaluation | ending)
            self.update_best(line, self.cfg.final_eval_tokens)
            if self.step == 0 and not self.continues:  # no step has saved
                self.save()
            world.first(
                lambda: checkpoint.amend(self.dir, best=self.standing["best"], beats_best=False)
            )
            self.log(line)
        self.progress.close()
        if world.rank == 0:
            self.watch.finish()
        if self.verbose:
            report.print_summary(self.dir, line, self.standing["best"], baseline)
            diagnosis.check_overfit(line, self.standing["best"]["step"])
        return line

    def on_signal(self, number: int, frame: FrameType | None) -> None:
        """Let the step finish. A second Ctrl-C does not wait, and nor does the last evaluation."""
        if self.is_saved_at_end:
            raise self.interrupted(f"all {self.step} steps are saved. To evaluate them")
        if self.stop_asked and number == signal.SIGINT:
            if self.files != self.dir:
                raise Interrupted(f"stopped. {self.dir} still holds the earlier run")
            raise self.interrupted("stopped. To continue from the last save")
        self.stop_asked = True

    def interrupted(self, message: str) -> Interrupted:
        return Interrupted(f"{message}:\n{signals.resume_command(self.cfg, self.dir)}")

    def diverged(self, sign: str) -> Diverged:
        message = f"training diverged: {sign} at step {self.step}."
        message += f" Try a learning_rate below {self.cfg.learning_rate:g}."
        saved = folder.steps(self.dir)
        if self.files != self.dir:
            message += f" {self.dir} still holds the earlier run."
        elif saved:
            message += f" The last good checkpoint is {saved[max(saved)]}."
        return Diverged(message)
