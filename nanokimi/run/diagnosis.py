"""What can make a run's numbers mislead: text that is not new, and overfitting."""

from typing import TYPE_CHECKING

import numpy as np

from nanokimi.notes import note
from nanokimi.run.metrics import Metrics

if TYPE_CHECKING:
    from data import Dataset

OVERFIT_GAP = 1.5  # of the validation loss, over the training loss
FAR_ABOVE_BASELINE = 1.25
LONGEST_SEARCHED = 200_000_000  # tokens of a training split, so that a start stays quick
OVERFIT_REMEDY = "more text, fewer steps, or more dropout and weight_decay"


# ---- Text that is not new ----


def check_validation(data: "Dataset") -> None:
    if len(data.train) > LONGEST_SEARCHED:
        return
    pieces = [piece[:2000] for piece in np.array_split(data.val, 50)]
    share = data.share_in_train(np.concatenate(pieces), n_bytes=48)
    if share >= 0.5:
        note(
            f"about {share:.0%} of the validation text is also in the training text, so the "
            "validation loss is too good. Remove the duplicates from the dataset"
        )


def check_sample(data: "Dataset", text: str) -> None:
    if len(data.train) > LONGEST_SEARCHED:
        return
    share = data.share_in_train(np.array(data.tokenizer.encode(text)), n_bytes=24)
    if share >= 0.3:
        note(
            f"about {share:.0%} of this sample is copied from the training text. "
            f"For new text, train with {OVERFIT_REMEDY}"
        )


# ---- Overfitting ----


def check_overfit(last: Metrics, best_step: int) -> None:
    """For a rise that came before the first evaluation, so that no earlier step was kept."""
    is_poor = last["val_bpb"] > FAR_ABOVE_BASELINE * last["baseline_bpb"]
    has_gap = "loss" in last and last["val_loss"] > OVERFIT_GAP * last["loss"]
    if best_step == last["step"] and is_poor and has_gap:
        note(
            f"the run overfit: its loss is {last['loss']:.2f} on the training text and "
            f"{last['val_loss']:.2f} on the validation text. Train with {OVERFIT_REMEDY}"
        )
