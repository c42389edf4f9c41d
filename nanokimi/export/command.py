"""Write a run as a Hugging Face folder, or as a GGUF file for llama.cpp.

nanokimi export --to=FOLDER                       the newest run under out/
nanokimi export --to=FILE.gguf
nanokimi export --out_dir=DIR --to=FOLDER --checkpoint=latest
"""

import os
from dataclasses import dataclass
from importlib.util import find_spec
from pathlib import Path
from typing import Literal

from nanokimi.errors import UserError
from nanokimi.export.checked import as_deepseek
from nanokimi.export.destination import Destination, write_folder
from nanokimi.export.tokenizer import Json, tokenizer_config, tokenizer_json
from nanokimi.export.weights import Tensors
from nanokimi.notes import note
from nanokimi.run import checkpoint


@dataclass
class ExportSettings:
    out_dir: str = ""  # the run's folder ("": the newest under out/)
    checkpoint: Literal["best", "latest"] = "best"  # best: the lowest validation loss
    to: str = ""  # a new or empty folder, or a new file whose name ends in .gguf


def export(cfg: ExportSettings) -> None:
    run = checkpoint.find_run(cfg.out_dir)
    destination = destination_for(os.fspath(cfg.to), run)  # refused before any weights are read
    write(*checkpoint.load(run, cfg.checkpoint), destination)


def write(saved: checkpoint.Checkpoint, weights: Tensors, destination: Destination) -> None:
    config, weights = as_deepseek(saved, weights)  # which checks that the logits are the same
    if destination.is_file:
        _write_gguf(destination, config, weights, saved.tokenizer)
    else:
        files = {
            "config.json": config,
            "tokenizer.json": tokenizer_json(saved.tokenizer),
            "tokenizer_config.json": tokenizer_config(saved.tokenizer),
        }
        write_folder(destination.path, files, weights)
    print(f"exported {saved.path} to {destination.path}")


def destination_for(to: str, run: Path) -> Destination:
    if not to.strip():
        raise UserError("name the folder or file to write, as in --to=my-model or --to=model.gguf")
    is_gguf = Path(to).name.lower().endswith(".gguf")
    if is_gguf and find_spec("gguf") is None:
        raise UserError("writing a GGUF file needs the gguf package: pip install gguf")
    destination = Destination(Path(os.path.realpath(os.path.expanduser(to))), is_file=is_gguf)
    destination.check()
    _check_outside_checkpoints(destination.path, run)
    return destination


def _check_outside_checkpoints(path: Path, run: Path) -> None:
    """Training deletes what is in there, and could take a folder called step-N for its own."""
    source = Path(os.path.realpath(run))
    if (source / "checkpoint.json").exists():  # --out_dir names one checkpoint
        read_from = [source.parent if source.parent.name == "checkpoints" else source]
    else:
        read_from = [source / "checkpoints", *checkpoint.steps(source).values()]
    for folder in read_from:
        if path.is_relative_to(os.path.realpath(folder)):
            raise UserError(f"{folder} is for a run's checkpoints: choose a --to outside it")


def _write_gguf(destination: Destination, config: Json, weights: Tensors, tokenizer: Json) -> None:
    from nanokimi.export import gguf  # it imports an optional package

    name = destination.path.name
    with destination.writing([name]) as draft:
        gguf.write(draft / name, config, weights, tokenizer)
    if tokenizer["name"] == "bpe":
        note(
            "llama.cpp lacks the word pattern of the bpe tokenizer, so it may split an uncommon "
            "run of whitespace, digits or punctuation in a prompt into other tokens"
        )
    if tokenizer["eot"] is None:
        note(
            "llama.cpp needs an end-of-text token, so the file has one that the run lacks; "
            "its --ignore-eos keeps it from being drawn"
        )
