"""Train trials. Each has a folder named by all that decides its result, so none is trained twice
and no stale one is reused."""

import contextvars
import gc
import linecache
import logging
import math
import multiprocessing
import shutil
import uuid
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager, suppress
from dataclasses import dataclass, field
from functools import partial
from pathlib import Path

import psutil
import torch
from tqdm import tqdm

from nanokimi.comparison import code, pool
from nanokimi.comparison.arms import Trial, data_settings, dataset_of
from nanokimi.comparison.text import counted
from nanokimi.device import device_name, keep_freed_memory, pick_device, total_memory
from nanokimi.errors import Diverged, UserError
from nanokimi.files import json_hash, read_json, write_json
from nanokimi.notes import logger, note
from nanokimi.once import one_command
from nanokimi.plugins import given, models
from nanokimi.run import checkpoint, updates
from nanokimi.run.metrics import Metrics, read_metrics
from nanokimi.run.watch import unwatched
from nanokimi.settings import Config, checks

Train = Callable[[Config], Metrics]
PROCESS_BYTES = 600e6  # Python and torch
BAR = "{n}/{total} runs |{bar}| {elapsed}, about {remaining} left"


@dataclass
class Runner:
    train: Train
    folder: Path
    metric: str
    jobs: int
    threads: int
    call: str = field(default_factory=lambda: uuid.uuid4().hex[:8])  # tells its runs from others'
    sources: dict[tuple[str, str], code.Hashes] = field(default_factory=dict)

    @contextmanager
    def started(self) -> Iterator[None]:
        self.bar = tqdm(total=0, bar_format=BAR, smoothing=0, mininterval=0, miniters=1, delay=1)
        with self.bar, pool.workers(self.jobs) as self.run_all:
            yield

    def expect(self, n_runs: int) -> None:
        self.bar.total += n_runs

    def run(self, trials: list[Trial]) -> None:
        """Give each its result."""
        calls: pool.Calls = {}
        for trial in trials:
            trial.key = self.key(trial.cfg)
            folder = self.folder / "runs" / trial.key
            if stored(folder, self.code_of(trial.cfg)) is None:
                calls[trial.key] = self.job(trial.cfg, folder)

        reused = len(trials) - len(calls)
        self.bar.initial += reused  # they say nothing about the time that is left
        self.bar.update(reused)
        for _ in self.run_all(calls):
            self.bar.update()

        for trial in trials:
            result = stored(self.folder / "runs" / trial.key, self.code_of(trial.cfg))
            if result is None:
                raise changed_meanwhile("a file that the code imports")
            trial.result = result
            trial.loss = result.get(self.metric, math.inf)
            for message in result["notes"]:
                note(message)

    def code_of(self, cfg: Config) -> code.Hashes:
        """The files that were known before any run, so that the order of the runs moves no key."""
        plugins = (cfg.model, cfg.optimizer)
        if plugins not in self.sources:
            self.sources[plugins] = code.hashes(code.training_files() | code.plugin_files(cfg))
        return self.sources[plugins]

    def key(self, cfg: Config) -> str:
        settings = checks.with_widths(cfg).values | dict.fromkeys([*data_settings(cfg), "out_dir"])
        versions = [code.version_of(cfg.model), code.version_of(cfg.optimizer), torch.__version__]
        sources = code.digest(self.code_of(cfg))
        tokens = dataset_of(cfg).fingerprint
        return json_hash([settings, tokens, sources, versions, machine(cfg, self.threads)])[:16]

    def job(self, cfg: Config, folder: Path) -> "Job":
        classes = classes_of(cfg)
        return Job(
            self.train,
            cfg.replace(out_dir=str(folder)),
            classes,
            cells=given.cells_of(classes.values()),
            sources=self.code_of(cfg),
            tokens=dataset_of(cfg).fingerprint,
            threads=self.threads,
            labels={"jobs": self.jobs, "call": self.call},
        )


@dataclass
class Job:
    """All that another process needs to train a trial and store its result."""

    train: Train
    cfg: Config
    classes: given.Classes
    cells: dict[str, tuple]  # of a notebook, which a traceback and the run's copy of the code show
    sources: code.Hashes  # the code and the tokens that its key promises
    tokens: str
    threads: int
    labels: Metrics  # to store with the result

    def __call__(self) -> None:
        gc.collect()  # the last trial's model may still hold its memory
        if multiprocessing.parent_process():  # these would change the process of a library's caller
            gc.freeze()  # so that the next collection is quick
            keep_freed_memory()
            linecache.cache.update(self.cells)
        # In an empty context it reads its files anew, also in the process of the comparison.
        contextvars.Context().run(self.train_and_store)

    def train_and_store(self) -> None:
        folder = Path(self.cfg.out_dir)
        notes: list[str] = []
        with one_command(), given.for_one_call(self.classes), as_a_trial(self.threads, notes):
            if edited := code.edited(self.sources):
                raise changed_meanwhile(edited[0])
            shutil.rmtree(folder, ignore_errors=True)  # what a stop left
            folder.mkdir(parents=True)
            result = self.result()
            if tokens_read(self.cfg) != self.tokens:
                raise changed_meanwhile(f"the text of dataset={self.cfg.dataset}")
            late = code.plugin_files(self.cfg) - set(map(Path, self.sources))
            result |= {"imported": code.hashes(late), "notes": notes} | self.labels
            result["place"] = json_hash(sorted(self.sources))
        shutil.rmtree(folder / "checkpoints", ignore_errors=True)
        write_json(folder / "result.json", result)

    def result(self) -> Metrics:
        cfg = self.cfg
        if cfg.compile:  # or the trials would use up torch's limit on recompiling
            torch.compiler.reset()
        try:
            last = self.train(cfg)
        except (Diverged, torch.linalg.LinAlgError):  # a plug-in's SVD may meet the NaN first
            return {"curve": []}
        except UserError as error:
            raise UserError(f"model={cfg.model}, optimizer={cfg.optimizer}: {error}") from None

        folder = Path(cfg.out_dir)
        curve = [line for line in read_metrics(folder) if "val_loss" in line]
        return last | {"curve": curve} | spectrum_of(folder)


@contextmanager
def as_a_trial(threads: int, notes: list[str]) -> Iterator[None]:
    """The threads decide how sums are rounded. The notes are kept, for the comparison to give."""
    with ExitStack() as stack:
        stack.callback(torch.set_num_threads, torch.get_num_threads())
        torch.set_num_threads(threads)
        keep = partial(keep_note, notes)
        logger.addFilter(keep)
        stack.callback(logger.removeFilter, keep)
        stack.enter_context(unwatched())
        yield


def classes_of(cfg: Config) -> given.Classes:
    """Another process would not find a model's ModelConfig in the cell beside it."""
    classes = {
        name: given.find(name, "") for name in (cfg.model, cfg.optimizer) if given.is_class(name)
    }
    if given.is_class(cfg.model):
        classes[given.config_name(classes[cfg.model])] = models.load(cfg.model).ModelConfig
    return classes


def keep_note(notes: list[str], record: logging.LogRecord) -> bool:
    notes.append(record.getMessage())
    return False


def spectrum_of(folder: Path) -> Metrics:
    """Of the hidden matrices, over all steps that were recorded."""
    lines = updates.read(folder)
    in_blocks = [line for line in lines if updates.block_of(line["name"])]
    return {"spectrum": updates.quartiles(in_blocks or lines)} if lines else {}


def tokens_read(cfg: Config) -> str:
    """Their fingerprint. A run that diverged may have no checkpoint to tell it."""
    with suppress(UserError):
        return checkpoint.find(Path(cfg.out_dir)).meta["data"]
    return dataset_of(cfg).fingerprint


def stored(folder: Path, sources: code.Hashes) -> Metrics | None:
    """A finished run's result, unless a file that it imported while training has changed."""
    with suppress(FileNotFoundError, ValueError, KeyError):
        result = read_json(folder / "result.json")
        # A copy of the project would import its own files, and not those that are on record.
        is_copy = result["imported"] and result["place"] != json_hash(sorted(sources))
        if not is_copy and not code.edited(result["imported"]):
            return result
    return None


def changed_meanwhile(what: str) -> UserError:
    return UserError(
        f"{what} changed during the comparison, and one table must not mix the two versions. "
        "Run the same command again: it compares the new version or, if you undo the edit, "
        "continues from here"
    )


def machine(cfg: Config, threads: int) -> str:
    device = pick_device(cfg.device)
    return (
        f"cpu, {counted(threads, 'thread')} a run" if device.type == "cpu" else device_name(device)
    )


def default_jobs(cfgs: list[Config], threads: int) -> int:
    """As many as the cores and the free memory allow. A GPU takes one."""
    if any(pick_device(cfg.device).type != "cpu" for cfg in cfgs):
        return 1
    cores = torch.get_num_threads()  # the physical ones, or OMP_NUM_THREADS
    memory = min(psutil.virtual_memory().available, total_memory(torch.device("cpu")))
    fitting = int(memory / max(map(bytes_needed, cfgs)))
    return max(1, min(cores // threads, fitting))


def bytes_needed(cfg: Config) -> float:
    """A high estimate: weights, gradients, moments and a checkpoint's copies, then activations."""
    parameters, per_token = checks.measure_model(cfg, dataset_of(cfg).tokenizer.vocab_size)
    return PROCESS_BYTES + 40 * parameters + 16 * per_token * cfg.batch_size * cfg.block_size
