"""Hold each path that this machine would take to the plain fp32 result of the CPU.

nanokimi check [--device=cpu] [--dtype=float16]

It prints a report to paste into a bug report.
"""

import platform
import sys
from dataclasses import dataclass
from importlib import metadata
from typing import Literal

import torch

from nanokimi import paths, settings
from nanokimi.device import device_name, total_memory
from nanokimi.errors import UserError, plain_errors
from nanokimi.scale import World


@dataclass
class CheckSettings:
    device: str = "auto"  # or "cpu", "mps", "cuda", "cuda:1"
    dtype: Literal["auto", "float32", "bfloat16", "float16"] = "auto"  # as in train.py


def verdict(path: paths.DevicePath, device: torch.device) -> str:
    if path.why_skipped:
        return f"skipped: {path.why_skipped}"
    remedy = f"Avoid it with {path.avoided_by}"
    try:
        error, seconds = paths.measure(path, device)
    except Exception as failure:
        reason = str(failure).strip().partition("\n")[0]
        return f"FAILED: {type(failure).__name__}: {reason.rstrip('.')}. {remedy}"
    figures = f"error {error:.1e}, {seconds * 1e3:,.1f} ms"
    if error < path.limit:
        return f"ok: {figures}"
    return f"FAILED: {figures}; the limit is {path.limit:g}. {remedy}"


def print_machine(world: World) -> None:
    wanted = ("nanokimi", "triton", "triton-windows")
    found = {package for name in wanted for package in metadata.distributions(name=name)}
    versions = [f"Python {platform.python_version()}", f"torch {torch.__version__}"]
    versions += [f"CUDA {torch.version.cuda}"] if torch.version.cuda else []
    versions += sorted({f"{package.name} {package.version}" for package in found})
    print(f"{', '.join(versions)}\n{platform.platform()}")
    memory = f"{total_memory(world.device) / 1e9:.1f} GB"
    print(f"{device_name(world.device)}, {memory}, {str(world.dtype).removeprefix('torch.')}\n")


def main(cfg: CheckSettings) -> None:
    world = paths.world_for(cfg.device, cfg.dtype)
    print_machine(world)
    failed = []
    for path in paths.all_paths(world):
        print(f"{path.name:33}", end="", flush=True)  # if the process dies, this says where
        text = verdict(path, world.device)
        print(text)
        if text.startswith("FAILED"):
            failed.append(path.name)
    if failed:
        sys.stdout.flush()
        raise UserError(f"these failed: {'; '.join(failed)}")


if __name__ == "__main__":
    with plain_errors():
        main(settings.from_command_line(CheckSettings, __doc__))
