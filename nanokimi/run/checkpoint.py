"""Checkpoints: safetensors and JSON, never pickles, written whole or not at all.

A checkpoint is the folder RUN/checkpoints/step-N. docs/runs.md describes the format.
"""

import json
import shutil
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from functools import partial
from pathlib import Path
from typing import Any

import torch
from safetensors import SafetensorError
from safetensors.torch import save_file
from torch import Tensor, nn

from nanokimi import scale
from nanokimi.errors import UserError
from nanokimi.files import file_hash, flush, json_hash, write_json
from nanokimi.run.packing import Pieces, Tensors, pack, unpack

FORMAT = 1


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

    def tensors(self, kind: str, rank: int = 0, size: int = 1) -> Pieces:
        """The files of "model" or "optimizer". The ranks share the work of checking them."""
        names = [name for name in self.meta["files"] if name.startswith(kind)]
        with self.reading():
            for name in names[rank::size]:
                if file_hash(self.path / name) != self.meta["files"][name]:
                    raise ValueError(f"{name} does not match its checksum")
            return Pieces([self.path / name for name in names])

    def weights(self) -> Tensors:
        """The model's whole state_dict, on the CPU."""
        pieces = self.tensors("model")
        return {name: pieces.read(name) for name in pieces.files}

    def restore_weights(self, model: nn.Module, world: scale.Holder) -> None:
        """Read what this rank holds. world.publish() then completes the model."""
        pieces, current = self.tensors("model", world.rank, world.size), model.state_dict()
        if odd := set(pieces.files) ^ set(current):
            raise RuntimeError(f"only one of the two has {', '.join(sorted(odd))}")
        for name, value in model.state_dict(keep_vars=True).items():
            if (shape := pieces.shape(name)) != list(value.shape):
                raise RuntimeError(f"{name} is {shape}, not {list(value.shape)}")
            if not isinstance(value, nn.Parameter):
                value.copy_(pieces.read(name))
            elif world.updates(value):
                world.held(value).copy_(pieces.read(name, world.rows(value)))

    def restore_optimizer(self, model: nn.Module, optimizer: Any, world: scale.Holder) -> None:
        pieces = self.tensors("optimizer", world.rank, world.size)

        def fetch(part: Any, p: Tensor, key: str) -> Tensor:
            value = pieces.read(key, world.rows(p))
            if scale.is_ours(part):  # this run's settings say how small a moment is kept
                value = value.float()
            fused = part.defaults.get("fused") or part.defaults.get("capturable")
            return value if key.endswith("/step") and not fused else value.to(p.device)  # as torch

        for (part, named), packed in zip(parts(model, optimizer, world), self.meta["optimizer"]):
            saved = dict(packed["dict"])
            by_name = dict(saved.pop("state")["dict"])
            saved = {key: unpack(value, pieces.read) for key, value in saved.items()}
            for group, current in zip(saved["param_groups"], part.state_dict()["param_groups"]):
                group.update({key: current[key] for key in FROM_SETTINGS if key in current})
            # load_state_dict would cast all state to its parameter's dtype, and all at once.
            common = {k: unpack(v, pieces.read) for k, v in by_name.items() if k not in named}
            part.load_state_dict(saved | {"state": common})
            for name, p in named.items():
                if name in by_name and world.updates(p):
                    state = unpack(by_name[name], partial(fetch, part, p))
                    part.state[world.masters.get(p, p)] = world.stow(p, state)


# A resumed run takes these from its settings; the rest of a group is the optimizer's own state.
FROM_SETTINGS = ("params", "param_names", "lr", "peak_lr", "weight_decay", "backend")


def parts(model: nn.Module, optimizer: Any, world: scale.Holder) -> Iterator[tuple[Any, Tensors]]:
    """Each optimizer (a plug-in comes with an AdamW), and its parameters by name, in order."""
    named = {world.masters.get(p, p): (name, p) for name, p in model.named_parameters()}
    for part in scale.parts(optimizer):
        yield part, dict(named[p] for group in part.param_groups for p in group["params"])


def own_share(model: nn.Module, optimizer: Any, world: scale.Holder) -> tuple[dict, list]:
    """The tensors that this rank writes, by kind, and each optimizer's state packed around them."""
    weights = {
        name: world.held(value)
        for name, value in model.state_dict(keep_vars=True).items()
        if (world.saves(value) if isinstance(value, nn.Parameter) else world.rank == 0)
    }
    tensors: Tensors = {}
    packed = []
    for i, (part, named) in enumerate(parts(model, optimizer, world)):
        rest, names = part.state_dict(), list(named)
        state = {names[k] if isinstance(k, int) else k: v for k, v in rest.pop("state").items()}
        mine = {
            name: value  # a plug-in may also keep state that belongs to no parameter
            for name, value in state.items()
            if (world.saves(named[name]) if name in named else world.rank == 0)
        }
        rest = pack(rest, str(i), tensors if world.rank == 0 else {})
        packed.append((dict(pack(mine, f"{i}/state", tensors)["dict"]), rest))
    return {"model": weights, "optimizer": tensors}, packed


def save(
    run: Path, meta: dict, model: nn.Module, optimizer: Any, world: scale.Holder | None = None
) -> None:
    """Write a new checkpoint beside the old ones, then drop all but it and the best."""
    world = world or scale.Holder()
    folder, draft = run / "checkpoints", run / "checkpoints" / "unfinished"
    meta = dict(format=FORMAT, **meta, optimizer=[], files={})
    clear = partial(shutil.rmtree, draft, ignore_errors=True)

    def write() -> tuple[dict[str, str], list]:
        (files, packed), hashes = own_share(model, optimizer, world), {}
        draft.mkdir(parents=True, exist_ok=True)
        for kind, tensors in files.items():
            path = draft / (kind + f"-{world.rank}" * (world.size > 1) + ".safetensors")
            copies = {key: t.to("cpu", copy=True).contiguous() for key, t in tensors.items()}
            try:
                save_file(copies, path)
            except SafetensorError as error:
                raise OSError(error) from None
            flush(path)
            hashes[path.name] = file_hash(path)
        return hashes, packed

    def commit(shares: list[tuple[dict[str, str], list]]) -> None:
        meta["files"] = {name: sha for hashes, _ in shares for name, sha in hashes.items()}
        for ranks in zip(*(packed for _, packed in shares)):
            state = {name: value for mine, _ in ranks for name, value in mine.items()}
            joined = [["state", {"dict": list(state.items())}], *ranks[0][1]["dict"]]
            meta["optimizer"].append({"dict": joined})
        write_json(draft / "checkpoint.json", dict(meta, sha256=json_hash(meta)))
        draft.rename(folder / f"step-{meta['step']:06d}")  # atomic: now it exists
        flush(folder)

    try:
        world.first(clear)
        world.first(partial(commit, world.each(write)))  # only once every rank has written
    except OSError as error:
        world.first(clear)
        raise UserError(f"could not save in {folder}: {error}. Earlier saves are whole") from None
    world.first(partial(drop, run, keep=(meta["step"], meta["best"]["step"])))


def drop(run: Path, keep: tuple[int, ...]) -> None:
    draft = run / "checkpoints" / "unfinished"
    shutil.rmtree(draft, ignore_errors=True)
    for step, path in steps(run).items():
        if step not in keep:
            shutil.rmtree(path.rename(draft))  # never half of one under a whole one's name


def steps(run: Path) -> dict[int, Path]:
    found = (run / "checkpoints").glob("step-*")
    return {int(path.name[5:]): path for path in found if path.name[5:].isdecimal()}


def find(out_dir: str | Path, which: str = "latest") -> Checkpoint:
    """A run's "latest" or "best" checkpoint. Without out_dir, the newest run's.
    A checkpoint's own folder gives that one."""
    run = find_run(out_dir)
    if (run / "checkpoint.json").exists():
        return Checkpoint(run)
    if not (saved := steps(run)):
        raise UserError(f"{run} holds no checkpoint" if run.exists() else f"there is no run {run}")
    latest = Checkpoint(saved[max(saved)])
    if which == "best" and latest.meta["best"]["step"] is not None:
        return Checkpoint(run / "checkpoints" / f"step-{latest.meta['best']['step']:06d}")
    return latest


def is_a_run(folder: Path) -> bool:
    """Other programs write files called config.json too."""
    with suppress(OSError, ValueError, TypeError):
        return {"init_from", "qk_clip"} <= set(json.loads((folder / "config.json").read_bytes()))
    return bool(steps(folder))


def find_run(out_dir: str | Path) -> Path:
    if out_dir:
        return Path(out_dir).expanduser()
    if not (configs := [x for x in Path("out").glob("*/config.json") if is_a_run(x.parent)]):
        raise UserError("there is no run under out/: train one, or name one with --out_dir")
    return max(configs, key=lambda path: path.stat().st_mtime_ns).parent
