"""Write one page that looks inside a run. It opens without a server or a network.

nanokimi inspect                                  the newest run under out/
nanokimi inspect out/muon --prompt="ROMEO:" --to=romeo.html
"""

import sys
from dataclasses import dataclass
from typing import Literal

from nanokimi import api, settings
from nanokimi.errors import UserError, plain_errors
from nanokimi.sampling import read_prompt


@dataclass
class InspectSettings:
    out_dir: str = ""  # the run's folder ("": the newest under out/). It may also stand alone
    prompt: str = ""  # the text to follow through the model, or FILE:path ("": validation text)
    to: str = ""  # the page ("": inspect.html in the run); only one of nanokimi's is replaced
    checkpoint: Literal["best", "latest"] = "best"  # best: the lowest validation loss
    model: str = ""  # the model's FILE.py ("": the one that the run names)
    accept_code_change: bool = False  # go on although the model's code has changed


def main(arguments: list[str]) -> None:
    if {"-h", "--help"} & set(arguments):
        return print(settings.help_for(InspectSettings, __doc__))
    paths, flags = settings.split_arguments(arguments, InspectSettings)
    cfg = settings.load(InspectSettings, [], flags)
    runs = [*paths, cfg.out_dir] if cfg.out_dir else paths
    if len(runs) > 1:
        raise UserError("a page is on one run. If the prompt has spaces, put it in quotes")
    prompt = read_prompt(cfg.prompt)
    run = runs[0] if runs else ""
    trained = api.load(
        run, cfg.checkpoint, model=cfg.model, accept_code_change=cfg.accept_code_change
    )
    target = cfg.to or trained.folder / "inspect.html"
    trained.inspect(prompt, to=target)
    print(f"wrote {target}")


if __name__ == "__main__":
    with plain_errors():
        main(sys.argv[1:])
