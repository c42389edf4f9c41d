"""Recognising the folders that nanokimi writes. Other programs use the same file names."""

from contextlib import suppress
from pathlib import Path

from nanokimi.files import read_json

# For each kind of folder: a JSON file, and the keys that give it away.
SIGNATURES = {
    "run": ("config.json", {"init_from", "out_dir", "max_iters", "text_field"}),
    "comparison": ("results.json", {"arguments", "arms", "metric"}),
    "export": ("config.json", {"architectures", "model_type", "num_nextn_predict_layers"}),
}
PAGE_SIGNATURE = b'<meta name="generator" content="nanokimi">'
MAX_SIGNATURE_BYTES = 1 << 24  # a larger file of one of those names is someone's data


def has_signature(folder: Path, kind: str) -> bool:
    name, keys = SIGNATURES[kind]
    if has_keys(folder / name, keys):
        return True
    # A run whose config.json is lost or damaged is still known by its checkpoints.
    checkpoints = folder.glob("checkpoints/step-*/checkpoint.json") if kind == "run" else ()
    return any(has_keys(path, {"format", "first_loss"}) for path in checkpoints)


def is_a_run(folder: Path) -> bool:
    return has_signature(folder, "run")


def is_our_page(path: Path) -> bool:
    with suppress(OSError), path.open("rb") as file:
        return PAGE_SIGNATURE in file.read(256)
    return False


def has_keys(path: Path, keys: set[str]) -> bool:
    with suppress(OSError, ValueError):
        if path.is_file() and path.stat().st_size < MAX_SIGNATURE_BYTES:
            return keys <= read_json(path).keys()
    return False
