"""What the training loop calls: open a run, record each step, and finish."""

import math
import signal
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager, nullcontext
from dataclasses import asdict
from pathlib import Path
from types import FrameType
from typing import TYPE_CHECKING

from torch import Tensor, nn

from nanokimi import files, scale
from nanokimi.device import explaining_failures
from nanokimi.errors import Diverged, Interrupted, UserError
from nanokimi.loader import ROOT
from nanokimi.packing import Tensors
from nanokimi.plugins import models
from nanokimi.run import (
    causality,
    changes,
    checkpoint,
    code,
    diagnosis,
    folder,
    groups,
    metrics,
    optimizer_probe,
    overwriting,
    probe,
    report,
    resume,
    signals,
    updates,
)
from nanokimi.run import state as saving
from nanokimi.run.checkpoint import Checkpoint, Standing
from nanokimi.run.clock import Clock
from nanokimi.run.metrics import Metrics
from nanokimi.run.modes import Modes
from nanokimi.run.watch import Watch
from nanokimi.scale import graphs
from nanokimi.settings import Config, checks

if TYPE_CHECKING:
    from data import Dataset

# As multiples of the first loss, or of a uniform guess's. Weights are saved only well short of
# divergence, so that a run can recover from any checkpoint.
DIVERGED_LOSS = 3
UNSOUND_LOSS = 2


class Run:
    """Nothing is written until open(), and then by rank 0 alone."""

    def __init__(
        self, cfg: Config, world: scale.World, script: str | Path = ROOT / "train.py"
    ) -> None:
        self.cfg = cfg = checks.with_widths(cfg)
        self.world = world
        self.script = Path(script).resolve()
        self.verbose = world.is_main_process and not cfg.quiet
        models.trust(cfg.model)
        # The text may lie elsewhere, if it is the same text. The world has checked the other two.
        own = ("dataset", "device", "dtype")
        world.agree({name: value for name, value in cfg.values.items() if name not in own})
        code.read_sources(cfg, self.script)  # now, before they can be edited

        self.resuming = cfg.init_from == "resume"
        self.is_named = bool(cfg.out_dir) or self.resuming
        self.dir = checkpoint.find_run(cfg.out_dir) if self.is_named else folder.new_name()
        self.source, self.continues = resume.origin(cfg, self.dir)
        self.check_folder()
        # An earlier run decides the tokenizer and, if this one continues it, the tokens too.
        self.vocabulary = self.source.tokenizer if self.source else None
        self.trained_on = self.source.meta["data"] if self.source and self.continues else None

        self.step = 0
        self.standing = Standing()
        self.is_new_model = False
        self.stop_asked = False
        self.is_saved_at_end = False

    # Starting

    def check_folder(self) -> None:
        if not self.resuming:
            inputs = [Path(self.cfg.dataset).expanduser()]
            inputs += [path for _, path in code.named_files(self.cfg, self.script)]
            inputs += [self.source.path] if self.source else []
            overwriting.check_writable(self.dir, self.cfg.overwrite, inputs)

    def check_fit(self, data: "Dataset") -> None:
        vocab_size = data.tokenizer.vocab_size
        checks.check_fit(self.cfg, len(data.train), len(data.val), vocab_size, self.world)

    def load_weights(self, model: nn.Module) -> None:
        """Those of an earlier run, if this one resumes or fine-tunes."""
        source = self.source
        world = self.world
        if source:
            is_own = self.continues
            self.is_new_model = world.first(lambda: changes.check_model(source, self.cfg, is_own))
            names = world.first(lambda: changes.fitting_weights(source, model, is_own))
            saving.restore_weights(source.tensors("model"), model, world, names)
            if is_own:
                saving.restore_training_weights(source.tensors("optimizer"), model, world)
            world.publish(model.parameters())

    @contextmanager
    def open(
        self, state: dict, product: nn.Module, data: "Dataset", validate: Callable[[int], Metrics]
    ) -> Iterator[None]:
        """`product` is the model, or a copy in `state`. `validate` scores it on so many tokens."""
        self.state = state
        self.state_names = list(saving.extras(state))  # the loop may add more as it goes
        self.product = product
        self.data = data
        self.validate = validate
        self.model = state["model"]
        self.optimizer = state["optimizer"]
        cfg = self.cfg
        world = self.world
        self.modes = Modes(self.model, self.optimizer, world)

        with explaining_failures(world.device, checks.SHRINK), ExitStack() as stack:
            world.agree({"their text": data.fingerprint})
            world.first(self.check_model)
            self.modes.train()  # also the mode in which an optimizer's state is saved
            world.publish(self.model.parameters())
            if self.source and self.continues:
                self.restore(self.source)

            self.groups = groups.describe(self.model, self.optimizer, world, cfg.optimizer)
            self.dir, self.facts = world.first(lambda: self.claim_folder(stack))
            if self.verbose:
                origin = f", from {self.source.path}" if self.source else ""
                report.print_header(cfg, f"{self.dir}{origin}", world, data, self.groups)
                checks.note_idle_settings(cfg, self.model, world.size)
            world.first(lambda: diagnosis.check_validation(data))

            progress = report.Progress(self.step, cfg.max_iters, self.verbose)
            self.progress = stack.enter_context(progress)
            self.watch = Watch(self.dir, cfg.tensorboard)
            stack.callback(self.watch.close)
            self.recorder = updates.Recorder(self.model, world, cfg.inspect_interval)
            with signals.handled_by(self.on_signal):
                self.start_clock()
                self.before_first_step()
                yield
        if self.stop_asked:  # too late to stop this run, but its caller may have more planned
            raise Interrupted(f"stopped, with {self.dir} finished and saved")

    def new_model(self) -> nn.Module:
        """As sampling will build it: a plain one on the CPU, whatever was done to the real one."""
        return changes.rebuild(self.cfg.model, models.config_values(self.model), self.cfg.seed)

    def check_model(self) -> None:
        changes.check_repeatable(self.model, self.new_model)
        if self.product is not self.model:
            saving.check_product(self.product, self.state)
        causality.check(self.new_model(), self.data.tokenizer.vocab_size, self.cfg.block_size)

    def restore(self, source: Checkpoint) -> None:
        """All but the weights, from this run's own checkpoint."""
        world = self.world
        world.first(lambda: changes.check_loop(source, self.cfg, self.state))
        rest = source.tensors("optimizer")
        world.each(lambda: saving.restore_rest(rest, source.meta, self.state, world))
        if source.meta["scaler"]:
            world.scaler.load_state_dict(source.meta["scaler"])
        self.step = source.step
        self.standing = source.standing()
        if self.is_new_model:  # the earlier weights were judged as another model
            self.standing.best = Standing().best
        self.is_saved_at_end = self.step == self.cfg.max_iters
        if self.is_saved_at_end and self.step > 0:  # only the final evaluation is left
            self.modes.eval()

    def claim_folder(self, stack: ExitStack) -> tuple[Path, dict]:
        """Write what does not change as the run goes. Returns that which each save repeats."""
        run = self.dir = self.dir if self.is_named else folder.make_new()
        run.mkdir(parents=True, exist_ok=True)
        stack.enter_context(overwriting.held(run))
        settings = self.cfg.values | {"out_dir": str(run)}
        if not self.resuming:
            self.check_folder()
            overwriting.set_aside(run)
        elif max(folder.steps(run), default=0) != self.step:
            raise UserError(f"another process has trained in {run}: run the command again")
        else:  # keep where its weights first came from
            settings["init_from"] = resume.saved_settings(run)["init_from"]

        files.write_json(run / "config.json", settings)
        files.write_json(run / groups.FILE, self.groups)
        metrics.rewind(run, self.step if self.continues else -1)
        updates.rewind(run, self.step)
        sources = code.read_sources(self.cfg, self.script)  # with any later imports
        text = self.data.text
        return run, dict(
            settings=settings,
            model=models.config_values(self.model),
            literals=checkpoint.literals(self.cfg.values),
            code=code.write(run, sources),
            model_file=next(iter(sources)),
            optimizer_probe=optimizer_probe.movements(self.cfg.values),
            state_names=self.state_names,
            tokenizer=self.data.tokenizer.to_dict(),
            data=self.data.fingerprint,
            dataset_path=self.data.path,
            n_documents=text.n_documents if text else 0,
            is_list=self.data.is_list,
            has_line_ends=text.has_line_ends if text else True,
        )

    def start_clock(self) -> None:
        world = self.world
        self.clock = Clock(world.device, self.standing.train_seconds)
        graphed = graphs.if_asked_for(world)

        def on_new_shape(x: Tensor, y: Tensor) -> None:
            world.note("compiling and loading kernels, which can take a minute the first time")
            self.clock.expect_compiling()
            if graphed and graphed.is_on:
                with models.seeded(0):
                    graphed.add(x, y)

        if world.device.type != "cpu" or self.cfg.compile or graphed:
            world.on_new_shape = on_new_shape

    def before_first_step(self) -> None:
        cfg = self.cfg
        if self.step == 0 and cfg.max_iters > 0:
            if self.source and not self.continues:  # so that fine-tuning never ends worse
                with self.clock.stopped():
                    line = self.read(self.validate(cfg.eval_tokens))
                    self.update_best(line, cfg.eval_tokens)
                    self.log(line)
                    self.save()
            if hasattr(self.model, "before_training"):
                self.model.before_training(self.data.train)
        self.record_updates()

    # Each step

    def is_due(self, step: int, interval: int) -> bool:
        """The last step never is: finish() logs it, with the final evaluation."""
        return interval > 0 and step % interval == 0 and step < self.cfg.max_iters

    @contextmanager
    def off_the_clock(self) -> Iterator[None]:
        """For an evaluation: the clock stops, and the model has the weights to evaluate."""
        with self.clock.stopped(), self.modes.eval_weights():
            yield

    def record(self, step: int, n_tokens: int, values: Metrics) -> None:
        """Log and save when due. Stop if training has diverged, or if the user has asked."""
        cfg = self.cfg
        is_last = step == cfg.max_iters
        must_stop = self.world.any(self.stop_asked)
        self.step = step
        self.standing.tokens += n_tokens
        self.clock.end_step(is_last or must_stop)
        self.progress.update()
        self.record_updates()

        must_save = is_last or must_stop or self.is_due(step, cfg.checkpoint_interval)
        must_log = step == 1 or "val_loss" in values or self.is_due(step, cfg.log_interval)
        if must_log or must_save:
            with self.clock.stopped():
                line = self.standing.last_line = self.read(values)
                is_best = self.update_best(line, cfg.eval_tokens)
                if must_log and not is_last:
                    self.log(line)
                if must_save or is_best:
                    self.save()
                elif step == 1:  # state that no checkpoint can hold is refused now
                    saving.gather_rest(self.state, self.world)
                if must_save and not is_last and "val_loss" not in line:
                    self.judge_latest()
        if is_last:
            self.modes.eval()  # for the final evaluation
        self.is_saved_at_end = is_last
        if must_stop:
            raise self.interrupted(f"saved step {step}. To continue")

    def record_updates(self) -> None:
        if self.recorder.has_work(self.step):
            with self.clock.stopped():
                self.recorder.after(self.step, self.dir)

    def read(self, values: Metrics) -> Metrics:
        """Bring the values to the host, and stop if they show that training has blown up."""
        standing = self.standing
        standing.train_seconds = self.clock.seconds
        line = dict(step=self.step, tokens=standing.tokens, train_seconds=standing.train_seconds)
        for name, value in metrics.as_python(values).items():
            line.setdefault(name, value)  # those three are never replaced
        if standing.first_loss is None:
            standing.first_loss = line.get("loss")
        limits = {"loss": DIVERGED_LOSS * self.starting_loss(), "val_loss": math.inf}
        for name, limit in limits.items():
            if not line.get(name, 0) < limit:
                raise self.diverged(f"{name} is {line[name]:.4g}")
        return metrics.finite(line)

    def starting_loss(self) -> float:
        return max(1, math.log(self.data.tokenizer.vocab_size), self.standing.first_loss or 0)

    def log(self, line: Metrics) -> None:
        if self.world.is_main_process:
            metrics.append(self.dir, line)
            self.watch.update(line)
        try:
            self.progress.show(line)
        except OSError:  # the reader of our output is gone, as when Ctrl-C ends `train.py | tee`
            self.stop_asked = True

    # The best step

    def update_best(self, line: Metrics, max_tokens: int) -> bool:
        """`line` may hold an evaluation of max_tokens. The first one fixes the tokens for all."""
        if "val_loss" not in line:
            return False
        best = self.standing.best
        is_first = best["step"] is None
        tokens = max_tokens if is_first else best["tokens"]
        is_comparable = self.n_scored(tokens) == self.n_scored(max_tokens)
        val_loss = line["val_loss"] if is_comparable else self.score(tokens)
        is_best = is_first or val_loss < best["val_loss"]
        if is_best:
            self.standing.best = {"step": self.step, "val_loss": val_loss, "tokens": tokens}
        return is_best

    def judge_latest(self) -> None:
        """A run may end at a save between evaluations. If it goes on, this one is forgotten."""
        best = self.standing.best
        if best["step"] is not None and self.score(best["tokens"]) < best["val_loss"]:
            self.world.first(lambda: checkpoint.amend(self.dir, beats_best=True))

    def score(self, max_tokens: int) -> float:
        is_training = self.step < self.cfg.max_iters
        with self.modes.eval_weights() if is_training else nullcontext():
            return self.validate(max_tokens)["val_loss"]

    def n_scored(self, max_tokens: int) -> float:
        return min(len(self.data.val), max_tokens or math.inf)

    # Saving and ending

    def save(self) -> None:
        world = self.world
        weights = saving.gather_weights(self.model, world)
        rest, layout = saving.gather_rest(self.state, world)
        validated = self.validated_weights()
        if validated is not None:  # the others are needed only for resuming
            rest |= {saving.TRAINING + name: value for name, value in weights.items()}
            weights = validated

        def write() -> None:
            meta = dict(step=self.step, **asdict(self.standing), **self.facts, **layout)
            meta["scaler"] = world.scaler.state_dict()
            meta["probe"] = asdict(self.examine(weights))
            files.flush(self.dir / "metrics.jsonl")
            checkpoint.save(self.dir, meta, weights, rest)
            if self.step > 0 or self.cfg.max_iters == 0:
                overwriting.discard_old(self.dir)

        world.first(write)

    def validated_weights(self) -> Tensors | None:
        """If they are not the weights that are being trained."""
        if self.product is not self.model:
            weights = self.product.state_dict() if self.world.is_main_process else {}
            widened = {n: x.float() if x.is_floating_point() else x for n, x in weights.items()}
            return self.world.join_rows(widened)
        if not self.modes.parts or self.step == 0:
            return None
        with self.modes.eval_weights():
            return saving.gather_weights(self.model, self.world)

    def examine(self, weights: Tensors) -> probe.Probe:
        """Run the weights before saving them. The step's own loss is from before its update."""
        model = self.new_model()
        model.load_state_dict(weights)
        if not all(p.isfinite().all() for p in model.parameters()):
            raise self.diverged("the weights are not finite")
        loss = probe.loss_on(model, self.data.train, self.cfg.block_size)
        if self.step and not loss < UNSOUND_LOSS * self.starting_loss():
            raise self.diverged(f"the updated weights have a loss of {loss:.4g}")
        return probe.of_model(model, self.data.tokenizer.vocab_size, self.cfg.block_size)

    def finish(self, evaluation: Metrics) -> Metrics:
        """Log the last step with its evaluation, unless an earlier start has. Returns that line."""
        world = self.world
        logged = world.first(lambda: metrics.read_metrics(self.dir))
        baseline = world.first(self.data.baseline)
        if logged and logged[-1]["step"] == self.step and metrics.is_final(logged[-1]):
            line = logged[-1]
        else:
            bytes_held = max(world.each(lambda: report.state_bytes(self.optimizer)))
            ending = {"baseline_bpb": baseline.bits_per_byte, "optimizer_bytes": bytes_held}
            line = self.read(self.standing.last_line | evaluation | ending)
            self.update_best(line, self.cfg.final_eval_tokens)
            if self.step == 0 and not self.continues:  # no step has saved
                self.save()
            best = self.standing.best
            world.first(lambda: checkpoint.amend(self.dir, best=best, beats_best=False))
            self.log(line)
        self.progress.close()
        if world.is_main_process:
            self.watch.finish()
        if self.verbose:
            report.print_summary(self.dir, line, self.standing.best, baseline)
            diagnosis.check_overfit(line, self.standing.best["step"])
        return line

    def on_signal(self, number: int, frame: FrameType | None) -> None:
        """Let the step finish. A second Ctrl-C does not wait, and nor does the last evaluation."""
        if self.is_saved_at_end:
            raise self.interrupted(f"all {self.step} steps are saved. To evaluate them")
        if self.stop_asked and number == signal.SIGINT:
            if overwriting.is_under_way(self.dir):
                raise Interrupted(f"stopped. {self.dir} still holds the earlier run")
            raise self.interrupted("stopped. To continue from the last save")
        self.stop_asked = True

    def interrupted(self, message: str) -> Interrupted:
        return Interrupted(f"{message}:\n{signals.resume_command(self.cfg, self.dir)}")

    def diverged(self, sign: str) -> Diverged:
        message = f"training diverged: {sign} at step {self.step}."
        message += f" Try a learning_rate below {self.cfg.learning_rate:g}."
        saved = folder.steps(self.dir)
        if overwriting.is_under_way(self.dir):
            message += f" {self.dir} still holds the earlier run."
        elif saved:
            message += f" The last good checkpoint is {saved[max(saved)]}."
        return Diverged(message)
