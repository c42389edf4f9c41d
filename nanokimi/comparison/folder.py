"""A comparison's folder: one writer at a time, who replaces only what a comparison wrote."""

import os
import re
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

from nanokimi.errors import UserError
from nanokimi.files import require_utf8
from nanokimi.notes import note
from nanokimi.publish import Ledger, drafting, locked, publish

REPORTS = ("results.json", "report.md", "compare.png")
PRIVATE = ".comparison"  # holds the lock, the drafts and the ledger


def ledger_of(folder: Path) -> Ledger:
    return Ledger(folder / PRIVATE / "written.json")


@contextmanager
def claimed(folder: Path) -> Iterator[None]:
    """Hold the folder, or refuse it if it is in use or has files of someone else's."""
    private = folder / PRIVATE
    if not private.exists():
        check_ownership(folder)  # first, so that a refusal leaves no trace
    private.mkdir(parents=True, exist_ok=True)
    in_use = f"another comparison is running in {folder}: wait for it, or choose another --out_dir"
    with locked(private / "lock", in_use, reentrant=True):
        check_ownership(folder)
        if ledger_of(folder).hashes() is None:  # a new folder, or one of version 0.1
            ledger_of(folder).add(folder / name for name in REPORTS if (folder / name).exists())
            if any((folder / "runs").glob("*/result.json")):
                note(
                    f"the runs in {folder} are kept, "
                    "but those that other code trained are not reused"
                )
        yield


@contextmanager
def new_reports(folder: Path) -> Iterator[Path]:
    """Yield a folder to write the REPORTS in, then put them in the place of the last ones."""
    with claimed(folder), drafting(folder / PRIVATE / "drafts") as drafts:
        yield drafts
        publish([drafts / name for name in REPORTS], folder, ledger_of(folder))


def check_ownership(folder: Path) -> None:
    require_utf8(folder, "--out_dir")
    if os.path.lexists(folder) and not folder.is_dir():
        raise UserError(f"{folder} is not a folder: choose another --out_dir")
    remedy = "move it away, or choose another --out_dir"
    ledger = ledger_of(folder)
    is_ours = has_first_releases_form if ledger.hashes() is None else ledger.has
    for name in REPORTS:
        path = folder / name
        if os.path.lexists(path) and not is_ours(path):
            raise UserError(f"{path} is not a comparison's, or has been edited since: {remedy}")
    runs = folder / "runs"
    if os.path.lexists(runs) and not is_our_runs_folder(runs):
        raise UserError(f"{runs} is not a comparison's: {remedy}")


def has_first_releases_form(report: Path) -> bool:
    """Version 0.1 kept no ledger."""
    if report.is_symlink() or not report.is_file():
        return False
    content = report.read_bytes()
    if report.name == "results.json":
        return content.startswith(b"{") and all(
            f'\n "{key}": '.encode() in content for key in ("arguments", "metric", "arms", "longer")
        )
    if report.name == "report.md":
        form = rb"# Comparison\s+`.*!\[The losses\]\(compare\.png\)\s+## Tuning\s+(\|[^\n]*\n)+"
        return re.fullmatch(form, content, re.DOTALL) is not None
    drawn_by_us = not content or b"Matplotlib" in content[:200]  # a kill could leave it empty
    return drawn_by_us and has_first_releases_form(report.with_name("results.json"))


def is_our_runs_folder(runs: Path) -> bool:
    """TensorBoard, for one, also writes to a folder of this name."""
    if not runs.is_dir():
        return False
    names = [path.name for path in runs.iterdir() if not path.name.startswith(".")]
    return not names or any(re.fullmatch("[0-9a-f]{16}", name) for name in names)
