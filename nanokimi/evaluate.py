"""Print a run's loss over the whole of a text. No run is made.

nanokimi evaluate book.txt                        the newest run under out/
nanokimi evaluate --out_dir=DIR --dataset=book.txt --checkpoint=latest
"""

import sys
from dataclasses import dataclass
from typing import Literal

from nanokimi import api, settings
from nanokimi.device import keep_freed_memory
from nanokimi.errors import UserError, plain_errors


@dataclass
class EvaluateSettings:
    dataset: str = ""  # the text: all that train.py reads. It may also stand alone
    out_dir: str = ""  # the run's folder ("": the newest under out/)
    checkpoint: Literal["best", "latest"] = "best"  # best: the lowest validation loss
    model: str = ""  # the model's FILE.py ("": the one that the run names)
    accept_code_change: bool = False  # go on although the model's code has changed
    encoding: str = "auto"  # of the text files, where it is not detected rightly
    text_field: str = "text"  # the column or field that holds a record's text
    documents: Literal["auto", "lines", "whole"] = "auto"  # auto: as the run read its own text
    device: str = "auto"  # or "cpu", "mps", "cuda", "cuda:1"


def main(arguments: list[str]) -> None:
    if {"-h", "--help"} & set(arguments):
        return print(settings.help_for(EvaluateSettings, __doc__))
    paths, flags = settings.split_arguments(arguments, EvaluateSettings)
    cfg = settings.load(EvaluateSettings, [], flags)
    texts = [*paths, cfg.dataset] if cfg.dataset else paths
    if len(texts) != 1:
        raise UserError("name one text or folder, as in `nanokimi evaluate book.txt --out_dir=RUN`")
    trained = api.load(
        cfg.out_dir,
        cfg.checkpoint,
        model=cfg.model,
        device=cfg.device,
        accept_code_change=cfg.accept_code_change,
    )
    windows = "overlapping" if trained.settings["eval_overlap"] else "separate"
    print(f"scoring step {trained.step} of {trained.folder} in {windows} windows", file=sys.stderr)
    result = trained.evaluate(
        texts[0], encoding=cfg.encoding, text_field=cfg.text_field, documents=cfg.documents
    )
    print(f"val_loss {result['val_loss']:.4f}\nval_bpb {result['val_bpb']:.4f}")


if __name__ == "__main__":
    keep_freed_memory()
    with plain_errors():
        main(sys.argv[1:])
