"""Checkpoints: safetensors and JSON, never pickles, written whole or not at all.

A checkpoint is the folder RUN/checkpoints/step-N. docs/runs.md describes the format.
"""

import ast
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from functools import partial
from pathlib import Path

from safetensors import SafetensorError
from safetensors.torch import save_file
from torch import nn
from torch.optim import Optimizer

from nanokimi import scale
from nanokimi.errors import UserError
from nanokimi.files import as_json, file_hash, flush, json_hash, read_json, write_json
from nanokimi.notes import note
from nanokimi.run import folder, state
from nanokimi.run.folder import drop, find_run, steps
from nanokimi.run.probe import Probe
from nanokimi.scale.packing import Pieces, Tensors

FORMAT = 1
TRIES = 5  # to read the latest checkpoint of a run that keeps saving newer ones


class Replaced(UserError):
    """The run is still training, and has dropped this checkpoint for a newer one."""


def upgraded(settings: dict) -> dict:
    """A stored run's settings. One that its release lacked gets the value that it acted on."""
    return {"size": 0, "documents": "whole", "val_split": "end"} | settings


class Checkpoint:
    """One saved step. Opening it reads checkpoint.json; the tensors are read on request."""

    def __init__(self, path: Path) -> None:
        self.path = path
        self.run = path.parent.parent if path.parent.name == "checkpoints" else path
        with self.reading():
            self.meta = read_json(path / "checkpoint.json")
            if self.meta["format"] > FORMAT:
                raise UserError(
                    f"{path} has format {self.meta['format']}, newer than this nanokimi's "
                    f"{FORMAT}: upgrade nanokimi"
                )
            if self.meta.pop("sha256") != json_hash(self.meta):
                raise ValueError("checkpoint.json does not match its checksum")
            self.step: int = self.meta["step"]
            self.settings = upgraded(self.meta["settings"])
            self.model_config = self.exact(self.meta["model"])
            self.tokenizer: dict = self.meta["tokenizer"]
            self.probe = Probe(**self.meta["probe"]) if self.meta.get("probe") else None

    def exact(self, values: dict) -> dict:
        """Settings that were read from JSON, with the tuples and keys that they had before."""
        values = dict(values)
        for name, literal in self.meta.get("literals", {}).items():
            with suppress(ValueError, SyntaxError):
                value = ast.literal_eval(literal)
                if name in values and as_json(value) == values[name]:
                    values[name] = value
        return values

    @property
    def start_token(self) -> int | None:
        """End-of-text, if the run has seen documents start after it."""
        return self.tokenizer["eot"] if self.meta.get("n_documents", 0) > 1 else None

    @property
    def is_list(self) -> bool:
        """Whether end-of-text stands for a line end."""
        return self.meta.get("is_list", False) and self.start_token is not None

    @property
    def reads_lines(self) -> bool:
        """It has seen end-of-text and no line end, so another text's lines are its documents."""
        return self.start_token is not None and not self.meta.get("has_line_ends", True)

    @contextmanager
    def reading(self) -> Iterator[None]:
        """Around code that reads these files, and around no other."""
        try:
            yield
        except (OSError, ValueError, LookupError, TypeError, SafetensorError) as error:
            if not self.path.exists():
                raise Replaced(f"{self.path} is gone: run the command again") from None
            raise UserError(
                f"the checkpoint {self.path} is damaged: {error}. "
                "Move it away to fall back on an earlier one, if the run has one"
            ) from None

    def tensors(self, kind: str, rank: int = 0, size: int = 1) -> Pieces:
        """The files of "model" or "optimizer". The ranks share the work of checking them."""
        with self.reading():
            names = [name for name in self.meta["files"] if name.startswith(kind)]
            if not all(map(folder.CHECKPOINT_FILE.fullmatch, names)):
                raise ValueError(f"it lists files that no checkpoint has: {names}")
            for name in names[rank::size]:
                if file_hash(self.path / name) != self.meta["files"][name]:
                    raise ValueError(f"{name} does not match its checksum")
            return Pieces([self.path / name for name in names])

    def weights(self) -> Tensors:
        """The model's whole state_dict, on the CPU."""
        return self.tensors("model").read_all()


def find(out_dir: str | Path, which: str = "latest") -> Checkpoint:
    """A run's "latest" or "best" checkpoint, or the one whose own folder is given."""
    for _ in range(TRIES):
        with suppress(Replaced):
            return find_once(find_run(out_dir), which)
    return find_once(find_run(out_dir), which)


def find_once(run: Path, which: str) -> Checkpoint:
    if which not in ("latest", "best"):
        raise UserError(f"checkpoint must be latest or best, not {which!r}")
    if (run / "checkpoint.json").exists():
        return Checkpoint(run)
    saved = steps(run)
    if not saved:
        raise UserError(f"{run} holds no checkpoint" if run.exists() else f"there is no run {run}")
    latest = Checkpoint(saved[max(saved)])
    best_step = latest.meta["best"]["step"]
    if which == "latest" or best_step is None or latest.meta.get("beats_best"):
        return latest
    if best_step not in saved and latest.path.exists():
        note(f"the best checkpoint of {run}, step {best_step}, is gone: taking the latest")
        return latest
    return Checkpoint(folder.step_folder(run, best_step))


def load(out_dir: str | Path, which: str) -> tuple[Checkpoint, Tensors]:
    """A checkpoint and its weights, even from a run that is training."""
    for _ in range(TRIES):
        saved = find(out_dir, which)
        with suppress(Replaced):
            return saved, saved.weights()
    raise UserError(f"{saved.run} saves faster than it can be read: raise its checkpoint_interval")


def save(
    run: Path,
    meta: dict,
    model: nn.Module,
    optimizer: Optimizer,
    world: scale.Placement | None = None,
    examine: Callable[[Tensors], dict] | None = None,
    eval_weights: Tensors | None = None,
    extra_tensors: Tensors | None = None,
) -> None:
    """Write a new checkpoint beside the old ones, then drop all but it and the best.

    `examine` gets the weights as they were written. It returns more for checkpoint.json, or
    raises to refuse them. `eval_weights` are saved in place of the model's own, which then go
    with the optimizer's state, since only resuming needs them. So do rank 0's `extra_tensors`.
    """
    world = world or scale.Placement()
    draft = folder.draft_folder(run)

    def write_own_files() -> tuple[dict[str, str], list[state.Packed]]:
        optimizer_tensors, packed = state.own_optimizer_state(model, optimizer, world)
        if extra_tensors and world.rank == 0:
            optimizer_tensors |= extra_tensors
        weights = state.own_weights(model, world)
        if eval_weights is not None:
            optimizer_tensors |= {state.TRAINING + name: value for name, value in weights.items()}
            weights = eval_weights
        suffix = f"-{world.rank}.safetensors" if world.size > 1 else ".safetensors"
        draft.mkdir(parents=True, exist_ok=True)
        hashes = write_tensors(draft / f"model{suffix}", weights)
        hashes |= write_tensors(draft / f"optimizer{suffix}", optimizer_tensors)
        return hashes, packed

    def commit(ranks: list[tuple[dict[str, str], list[state.Packed]]]) -> None:
        whole = dict(format=FORMAT, **meta, files={})
        for hashes, _ in ranks:
            whole["files"] |= hashes
        whole["optimizer"] = state.join_ranks([packed for _, packed in ranks])
        if examine:
            paths = [draft / name for name in whole["files"] if name.startswith("model")]
            whole |= examine(Pieces(paths).read_all())
        write_meta(draft, whole)
        folder.publish_draft(run, meta["step"])

    try:
        world.first(partial(folder.clear_draft, run))
        world.first(partial(commit, world.each(write_own_files)))  # once every rank has written
    except (OSError, UserError) as error:
        with suppress(OSError, UserError):
            world.first(partial(folder.clear_draft, run))
        if isinstance(error, UserError):
            raise
        raise UserError(
            f"could not save in {draft.parent}: {error}. Earlier saves are whole"
        ) from None
    world.first(partial(drop, run, keep=(meta["step"], meta["best"]["step"])))


def literals(settings: dict) -> dict[str, str]:
    """The settings that JSON would change, as Python writes them."""
    return {name: repr(value) for name, value in settings.items() if as_json(value) != value}


def write_tensors(path: Path, tensors: Tensors) -> dict[str, str]:
    """Returns the file's checksum under its name."""
    copies = {key: tensor.to("cpu", copy=True).contiguous() for key, tensor in tensors.items()}
    try:
        save_file(copies, path)
    except SafetensorError as error:
        raise OSError(error) from None
    flush(path)
    return {path.name: file_hash(path)}


def write_meta(path: Path, meta: dict) -> None:
    write_json(path / "checkpoint.json", dict(meta, sha256=json_hash(meta)))


def amend(run: Path, **verdict: dict | bool) -> None:
    """Tell the latest checkpoint of an evaluation that came after it was saved."""
    saved = steps(run)
    latest = Checkpoint(saved[max(saved)])
    if not latest.path.is_symlink():
        meta: dict = latest.meta | verdict
        write_meta(latest.path, meta)
        drop(run, keep=(latest.step, meta["best"]["step"]))
