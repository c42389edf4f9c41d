"""Checkpoints: safetensors and JSON, never pickles, written whole or not at all.

A checkpoint is the folder RUN/checkpoints/step-N. docs/runs.md describes the format.
"""

import hashlib
import json
import os
import shutil
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import Any

import torch
from safetensors import SafetensorError
from safetensors.torch import load_file, save_file
from torch import Tensor, nn

from nanokimi.errors import UserError

FORMAT = 1
Tensors = dict[str, Tensor]


class Checkpoint:
    """One saved step. Opening it reads checkpoint.json; the tensors are read on request."""

    def __init__(self, path: Path) -> None:
        self.path = path
        with self.reading():
            self.meta = json.loads((path / "checkpoint.json").read_bytes())
            if self.meta["format"] > FORMAT:
                raise UserError(
                    f"{path} has format {self.meta['format']}, newer than this nanokimi's "
                    f"{FORMAT}: upgrade nanokimi"
                )
            if self.meta.pop("sha256") != json_hash(self.meta):
                raise ValueError("checkpoint.json does not match its checksum")
            self.step, self.settings = self.meta["step"], self.meta["settings"]
            self.model_config, self.tokenizer = self.meta["model"], self.meta["tokenizer"]

    @contextmanager
    def reading(self) -> Iterator[None]:
        try:
            yield
        except (OSError, ValueError, LookupError, TypeError, SafetensorError) as error:
            raise UserError(
                f"the checkpoint {self.path} is damaged: {error}. "
                "Move it away to fall back on an earlier one, if the run has one"
            ) from None
        except torch.OutOfMemoryError:
            raise
        except RuntimeError as error:
            raise UserError(f"{self.path} does not fit the model in model.py: {error}") from None

    def tensors(self, kind: str) -> Tensors:
        name = f"{kind}.safetensors"
        with self.reading():
            if file_hash(self.path / name) != self.meta["files"][name]:
                raise ValueError(f"{name} does not match its checksum")
            # Copies: a mapped file cannot be deleted on Windows, and ours will be.
            return {key: t.clone() for key, t in load_file(self.path / name).items()}

    def weights(self) -> Tensors:
        """The model's whole state_dict, on the CPU."""
        return self.tensors("model")

    def restore_optimizer(self, model: nn.Module, optimizer: Any) -> None:
        tensors = self.tensors("optimizer")
        for (part, named), packed in zip(parts(model, optimizer), self.meta["optimizer"]):
            saved = unpack(packed, tensors)
            for group, current in zip(saved["param_groups"], part.state_dict()["param_groups"]):
                group.update({key: current[key] for key in FROM_SETTINGS if key in current})
            by_name = saved["state"]
            saved["state"] = {i: by_name[name] for i, name in enumerate(named) if name in by_name}
            part.load_state_dict(saved)
            for name, p in named.items():  # that cast all state to its parameter's dtype: undo it
                for key, value in by_name.get(name, {}).items():
                    if isinstance(value, Tensor):
                        part.state[p][key] = value.to(part.state[p][key].device)


# A resumed run takes these from its settings; the rest of a group is the optimizer's own state.
FROM_SETTINGS = ("params", "param_names", "lr", "peak_lr", "weight_decay", "backend")


def parts(model: nn.Module, optimizer: Any) -> Iterator[tuple[Any, Tensors]]:
    """Each optimizer (a plug-in comes with an AdamW), and its parameters by name, in order."""
    names = {p: name for name, p in model.named_parameters()}
    for part in getattr(optimizer, "parts", [optimizer]):
        yield part, {names[p]: p for group in part.param_groups for p in group["params"]}


def save(run: Path, meta: dict[str, Any], model: nn.Module, optimizer: Any) -> None:
    """Write a new checkpoint beside the old ones, then drop all but it and the best."""
    files: dict[str, Tensors] = {"model": model.state_dict(), "optimizer": {}}
    meta = dict(format=FORMAT, **meta, optimizer=[], files={})
    for i, (part, named) in enumerate(parts(model, optimizer)):
        state, names = part.state_dict(), list(named)
        state["state"] = {names[index]: value for index, value in state["state"].items()}
        meta["optimizer"].append(pack(state, str(i), files["optimizer"]))

    folder, draft = run / "checkpoints", run / "checkpoints" / "unfinished"
    shutil.rmtree(draft, ignore_errors=True)
    try:
        draft.mkdir(parents=True)
        for kind, tensors in files.items():
            path = draft / f"{kind}.safetensors"
            save_file({k: t.to("cpu", copy=True).contiguous() for k, t in tensors.items()}, path)
            flush(path)
            meta["files"][path.name] = file_hash(path)
        write_json(draft / "checkpoint.json", dict(meta, sha256=json_hash(meta)))
        draft.rename(folder / f"step-{meta['step']:06d}")  # atomic: now it exists
        flush(folder)
    except (OSError, SafetensorError) as error:
        shutil.rmtree(draft, ignore_errors=True)
        raise UserError(f"could not save in {folder}: {error}. Earlier saves are whole") from None
    for step, path in steps(run).items():
        if step not in (meta["step"], meta["best"]["step"]):
            shutil.rmtree(path.rename(draft))  # never half a checkpoint under a whole one's name


def steps(run: Path) -> dict[int, Path]:
    found = (run / "checkpoints").glob("step-*")
    return {int(path.name[5:]): path for path in found if path.name[5:].isdecimal()}


def find(out_dir: str | Path, which: str = "latest") -> Checkpoint:
    """A run's "latest" or "best" checkpoint. Without out_dir, the newest run's."""
    run = find_run(out_dir)
    if not (saved := steps(run)):
        raise UserError(f"{run} holds no checkpoint")
    latest = Checkpoint(saved[max(saved)])
    if which == "best" and latest.meta["best"]["step"] is not None:
        return Checkpoint(run / "checkpoints" / f"step-{latest.meta['best']['step']:06d}")
    return latest


def find_run(out_dir: str | Path) -> Path:
    if out_dir:
        return Path(out_dir).expanduser()
    if not (configs := list(Path("out").glob("*/config.json"))):
        raise UserError("there is no run under out/: train one, or name one with --out_dir")
    return max(configs, key=lambda path: path.stat().st_mtime_ns).parent


def pack(value: Any, key: str, tensors: Tensors) -> Any:
    """Any nest of containers as JSON, with its tensors moved into `tensors` under their paths."""
    if isinstance(value, Tensor):
        tensors[key] = value
        return {"tensor": key}
    if isinstance(value, dict):
        return {"dict": [[k, pack(v, f"{key}/{k}", tensors)] for k, v in value.items()]}
    if isinstance(value, list | tuple):
        items = [pack(v, f"{key}/{i}", tensors) for i, v in enumerate(value)]
        return {"tuple": items} if isinstance(value, tuple) else items
    if not isinstance(value, int | float | str | None):
        raise UserError(f"cannot save the optimizer's {key}: keep tensors, numbers and text only")
    return value


def unpack(value: Any, tensors: Tensors) -> Any:
    match value:
        case {"tensor": key}:
            return tensors[key]
        case {"dict": items}:
            return {k: unpack(v, tensors) for k, v in items}
        case {"tuple": items}:
            return tuple(unpack(items, tensors))
    return [unpack(v, tensors) for v in value] if isinstance(value, list) else value


def write_json(path: Path, value: Any) -> None:
    write_text(path, json.dumps(value, indent=1) + "\n")


def write_text(path: Path, text: str) -> None:
    draft = path.with_suffix(".unfinished")
    draft.write_text(text, encoding="utf-8")
    flush(draft)
    draft.replace(path)
    flush(path.parent)


def flush(path: Path) -> None:
    """Make a file, or a folder's list of files, survive a power cut."""
    with suppress(PermissionError):  # Windows cannot open a folder
        handle = os.open(path, os.O_RDONLY if path.is_dir() else os.O_RDWR)
        try:
            os.fsync(handle)
        finally:
            os.close(handle)


def json_hash(value: Any) -> str:
    return hashlib.sha256(json.dumps(value).encode()).hexdigest()


def file_hash(path: Path) -> str:
    digest = hashlib.sha256()
    with path.open("rb") as file:
        while block := file.read(2**20):
            digest.update(block)
    return digest.hexdigest()
