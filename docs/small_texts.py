"""Print the table of docs/results.md, "Small texts": each run's loss over the baseline's.

python -m docs.small_texts book.txt another.txt

A run gets so many kilobytes from the middle of a text, or all of it, and no other setting.
"""

import sys
import tempfile
from pathlib import Path

import nanokimi
from nanokimi.decoding import read_text
from nanokimi.device import keep_freed_memory
from nanokimi.errors import plain_errors

KILOBYTES = (20, 150, 750)
MODELS = ("k2", "speedrun")


def middle(text: str, kilobytes: int) -> str:
    content = text.encode()
    start = max(0, len(content) - 1000 * kilobytes) // 2
    return content[start : start + 1000 * kilobytes].decode(errors="ignore")


def row(name: str, text: str) -> str:
    cells = []
    for model in MODELS:
        with tempfile.TemporaryDirectory() as folder:
            last = nanokimi.fit(text=text, model=model, out_dir=folder, quiet=True).metrics[-1]
            n_bytes = sum(path.stat().st_size for path in Path(folder).rglob("*"))
        ratio = last["val_bpb"] / last["baseline_bpb"]
        cells.append(f"{ratio:.3f} | {last['train_seconds']:.0f}")
    about = f"{name} | {len(text.encode()) / 1000:.0f} | {last['baseline_bpb']:.3f}"
    return f"| {about} | {' | '.join(cells)} | {n_bytes / 1e6:.0f} |"


def main(paths: list[Path]) -> None:
    if not paths:
        sys.exit(__doc__)
    print("| Text | KB | Counting, bits per byte | K2 | Seconds | Speedrun | Seconds | Its MB |")
    print("|---|--:|--:|--:|--:|--:|--:|--:|")
    for path in paths:
        for kilobytes in KILOBYTES:
            print(row(path.stem, middle(read_text(path), kilobytes)), flush=True)


if __name__ == "__main__":
    keep_freed_memory()
    with plain_errors():
        main([Path(word) for word in sys.argv[1:]])
