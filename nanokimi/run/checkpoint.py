"""Checkpoints: safetensors and JSON, never pickles, written whole or not at all.

A checkpoint is the folder RUN/checkpoints/step-N. docs/runs.md describes the format.
"""

import ast
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from dataclasses import dataclass, field, fields
from pathlib import Path

from safetensors import SafetensorError
from safetensors.torch import save_file

from nanokimi.errors import UserError
from nanokimi.files import as_json, file_hash, flush, json_hash, read_json, require_utf8, write_json
from nanokimi.notes import note
from nanokimi.outputs import is_a_run
from nanokimi.packing import Tensors
from nanokimi.run import folder, overwriting
from nanokimi.run.folder import drop, steps
from nanokimi.run.pieces import Pieces
from nanokimi.run.probe import Probe

FORMAT = 1
TRIES = 5  # to read the latest checkpoint of a run that keeps saving newer ones


class Replaced(UserError):
    """The run is still training, and has dropped this checkpoint for a newer one."""


def upgraded(settings: dict) -> dict:
    """A stored run's settings. One that its release lacked gets the value that it acted on."""
    return {"size": 0, "documents": "whole", "val_split": "end", "eval_overlap": False} | settings


@dataclass
class Standing:
    """Where a run stands at a step."""

    tokens: int = 0
    train_seconds: float = 0.0
    first_loss: float | None = None
    best: dict = field(default_factory=lambda: {"step": None, "val_loss": None})
    last_line: dict = field(default_factory=dict)  # that step's metrics


class Checkpoint:
    """One saved step. Opening it reads checkpoint.json; the tensors are read on request."""

    def __init__(self, path: Path) -> None:
        self.path = path
        self.run = path.parent.parent if path.parent.name == "checkpoints" else path
        self.checked: set[str] = set()  # the files whose checksums hold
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

    def standing(self) -> Standing:
        names = [item.name for item in fields(Standing) if item.name in self.meta]
        standing = Standing(**{name: self.meta[name] for name in names})
        is_from_the_end = standing.best["step"] == self.settings["max_iters"]
        scored_on = self.settings["final_eval_tokens" if is_from_the_end else "eval_tokens"]
        standing.best = {"tokens": scored_on} | standing.best  # which older runs did not keep
        return standing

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

    def tensors(self, kind: str) -> Pieces:
        """The files of "model" or "optimizer", once their checksums have been seen to hold."""
        with self.reading():
            names = [name for name in self.meta["files"] if name.startswith(kind)]
            if not all(map(folder.CHECKPOINT_FILE.fullmatch, names)):
                raise ValueError(f"it lists files that no checkpoint has: {names}")
            for name in sorted(set(names) - self.checked):
                if file_hash(self.path / name) != self.meta["files"][name]:
                    raise ValueError(f"{name} does not match its checksum")
            self.checked.update(names)
            return Pieces([self.path / name for name in names])

    def weights(self) -> Tensors:
        """The model's whole state_dict, on the CPU."""
        return self.tensors("model").read_all()


def find_run(out_dir: str | Path) -> Path:
    """Without out_dir, the newest under out/."""
    if out_dir:
        run = Path(out_dir).expanduser()
        require_utf8(run, "--out_dir")
        overwriting.recover(run)
        return run
    for run in Path("out").glob("*"):
        overwriting.recover(run)
    configs = [path for path in Path("out").glob("*/config.json") if is_a_run(path.parent)]
    if not configs:
        raise UserError("there is no run under out/: train one, or name one with --out_dir")
    return max(configs, key=lambda path: path.stat().st_mtime_ns).parent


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
    if not saved and overwriting.is_under_way(run):
        raise UserError(f"a new run is overwriting {run}, and has not saved yet")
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


def save(run: Path, meta: dict, weights: Tensors, rest: Tensors) -> None:
    """Write a new checkpoint beside the old ones, then drop all but it and the best."""
    draft = folder.draft_folder(run)
    try:
        folder.clear_draft(run)
        draft.mkdir(parents=True)
        hashes = {}
        for name, tensors in [("model.safetensors", weights), ("optimizer.safetensors", rest)]:
            save_file(tensors, draft / name)
            flush(draft / name)
            hashes[name] = file_hash(draft / name)
        write_meta(draft, dict(format=FORMAT, **meta, files=hashes))
        folder.publish_draft(run, meta["step"])
    except (OSError, SafetensorError) as error:
        with suppress(OSError):
            folder.clear_draft(run)
        raise UserError(
            f"could not save in {draft.parent}: {error}. Earlier saves are whole"
        ) from None
    drop(run, keep=(meta["step"], meta["best"]["step"]))


def literals(settings: dict) -> dict[str, str]:
    """The settings that JSON would change, as Python writes them."""
    return {name: repr(value) for name, value in settings.items() if as_json(value) != value}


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
