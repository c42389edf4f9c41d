"""Write a run as a Hugging Face folder, or as a GGUF file for llama.cpp.

nanokimi export --to=FOLDER                       the newest run under out/
nanokimi export --to=FILE.gguf
nanokimi export --out_dir=DIR --to=FOLDER --checkpoint=latest
"""

import json
import os
import shutil
from dataclasses import dataclass
from pathlib import Path
from typing import Literal

from safetensors.torch import save_file

from nanokimi.export.checked import as_deepseek
from nanokimi.export.destination import destination_for, is_gguf, writing
from nanokimi.export.tokenizer import Json, tokenizer_config, tokenizer_json
from nanokimi.packing import Tensors
from nanokimi.run import checkpoint
from nanokimi.run.probe import Probe


@dataclass
class ExportSettings:
    out_dir: str = ""  # the run's folder ("": the newest under out/)
    checkpoint: Literal["best", "latest"] = "best"  # best: the lowest validation loss
    to: str = ""  # a new or empty folder, or a new file whose name ends in .gguf


def export(cfg: ExportSettings) -> None:
    run = checkpoint.find_run(cfg.out_dir)
    target = destination_for(os.fspath(cfg.to), run)  # refused before any weights are read
    saved, weights = checkpoint.load(run, cfg.checkpoint)
    write(saved, weights, saved.probe, target)


def write(
    saved: checkpoint.Checkpoint, weights: Tensors, probe: Probe | None, target: Path
) -> None:
    config, weights = as_deepseek(saved, weights, probe)  # which checks the logits
    with writing(target) as draft:
        if is_gguf(target):
            from nanokimi.export import gguf  # it imports an optional package

            gguf.write(draft, config, weights, saved.tokenizer)
        else:
            write_folder(draft, config, weights, saved.tokenizer)
    print(f"exported {saved.path} to {target}")


def write_folder(folder: Path, config: Json, weights: Tensors, tokenizer: Json) -> None:
    folder.mkdir()
    for name, value in [
        ("config.json", config),
        ("tokenizer.json", tokenizer_json(tokenizer)),
        ("tokenizer_config.json", tokenizer_config(tokenizer)),
    ]:
        (folder / name).write_text(json.dumps(value, indent=1) + "\n", encoding="utf-8")
    save_file(weights, folder / "model.safetensors", {"format": "pt"})
    shutil.copymode(folder / "config.json", folder / "model.safetensors")  # it was made private
