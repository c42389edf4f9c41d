"""The memory table of docs/results.md, on Linux: PYTHONPATH=. python tests/scale_table.py"""

import ctypes
import os
import re
import tempfile
from pathlib import Path
from unittest import mock

from conftest import configured
from scale_worker import Group, observed

from nanokimi import device
from nanokimi.run import Run

MODEL = dict(n_layer=8, n_head=4, n_embd=256, n_experts=8, experts_per_token=2, block_size=128)
RUN = dict(batch_size=2, gradient_accumulation_steps=4, max_iters=2, tokenizer="byte")
RUN |= dict(device="cpu", quiet=True, sample_tokens=0, overwrite=True)
SMALL = dict(first_moment_dtype="float8", second_moment_dtype="bfloat16")
ROWS = [
    (1, {}),
    (1, dict(master_weights=True)),
    (1, dict(first_moment_dtype="bfloat16", second_moment_dtype="bfloat16")),
    (1, SMALL),
    (1, dict(activation_checkpointing=True)),
    *[(4, dict(zero_stage=stage)) for stage in range(4)],
    (4, dict(zero_stage=1, master_weights=True)),
    (4, dict(zero_stage=3, master_weights=True, **SMALL, activation_checkpointing=True)),
]


def resident(field):
    return 1024 * int(re.search(field + r":\s*(\d+)", Path("/proc/self/status").read_text())[1])


def measure(settings):
    """The peak is the most resident memory during step 2, less what Python and torch take."""
    mmap_threshold, peaks, record = -3, [], Run.record
    ctypes.CDLL(None).mallopt(mmap_threshold, 16384)  # so that what is freed leaves the process

    def recording(run, *arguments):
        peaks.append(resident("VmHWM"))
        record(run, *arguments)
        Path("/proc/self/clear_refs").write_text("5")  # resets VmHWM

    with (
        mock.patch.object(device, "keep_freed_memory"),
        mock.patch.object(Run, "record", recording),
    ):
        if settings["alone"]:
            del os.environ["RANK"]
        values = {key: value for key, value in settings.items() if key != "alone"}
        observed(configured(**values | dict(n_embd=16, n_layer=2, block_size=8)))  # loads the code
        return observed(configured(**values)) | {"peak": peaks[3] - peaks[1]}


def main():
    columns = ["weights", "masters", "gradients", "state", "peak"]
    print(f"| ranks | settings | {' | '.join(columns)} |\n|---|---|{'--:|' * len(columns)}")
    for size, changes in ROWS:
        with tempfile.TemporaryDirectory() as folder:
            (text := Path(folder, "text.txt")).write_text(" ".join(map(str, range(1500))))
            files = dict(dataset=str(text), out_dir=f"{folder}/run", alone=size == 1)
            group = Group(size, folder)
            ranks = group(measure, MODEL | RUN | files | changes)
            group.close()
        cells = [f"{max(rank[key] for rank in ranks) / 1e6:.1f}" for key in columns]
        names = " ".join(f"`{key}={value}`" for key, value in changes.items())
        print(f"| {size} | {names} | {' | '.join(cells)} |", flush=True)


if __name__ == "__main__":
    main()
