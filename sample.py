"""Stream text from a trained run. Only the text goes to standard output.

python sample.py                                  the newest run under out/
python sample.py --interactive                    continue each line that you type
python sample.py --out_dir=DIR --prompt="ROMEO:" --temperature=0.7
"""

import codecs
import sys
from collections.abc import Callable, Iterator
from dataclasses import dataclass, replace
from functools import partial
from itertools import chain, takewhile
from pathlib import Path
from typing import ClassVar, Literal

import torch
from torch import Tensor, nn

import model as k2
from data import Dataset, Tokenizer
from nanokimi import settings
from nanokimi.device import pick_device
from nanokimi.errors import UserError, plain_errors
from nanokimi.next_token import Steering
from nanokimi.notes import note
from nanokimi.plugins import models
from nanokimi.run.changes import load_run
from nanokimi.run.diagnosis import check_sample
from nanokimi.sampling import cache_works, has_own_generate, heal, interact, read_prompt
from nanokimi.settings.checks import check_ranges

REPETITION_PENALTY = 1.3
N_SHOWN = 10  # short documents, after training


@dataclass
class SampleSettings:
    out_dir: str = ""  # the run's folder ("": the newest under out/)
    checkpoint: Literal["best", "latest"] = "best"  # best: the lowest validation loss
    prompt: str = ""  # the text to continue, or FILE:path; --start works too
    max_new_tokens: int = 500  # fewer if the model ends its document
    num_samples: int = 1  # how many continuations
    temperature: float = 0.8  # below 1 is more predictable; 0 always takes the likeliest token
    top_k: int = 0  # draw from this many likeliest tokens (0: all)
    top_p: float = 1.0  # draw from the likeliest tokens that make up this probability
    repetition_penalty: float | None = None  # against loops (1: off; None: 1.3, 1 at temperature 0)
    seed: int = 1337  # of the draws
    device: str = "auto"  # or "cpu", "mps", "cuda", "cuda:1"
    model: str = ""  # the model's FILE.py ("": the one that the run names)
    accept_code_change: bool = False  # go on although the model's code has changed
    use_cache: bool = True  # keep the past tokens' keys and values, if the model can
    interactive: bool = False  # continue each typed line; Ctrl-C stops a sample, Ctrl-D leaves

    aliases: ClassVar = {"start": "prompt"}


def continuation(
    model: nn.Module,
    tokenizer: Tokenizer,
    cfg: SampleSettings,
    start: int | None = None,
    is_list: bool = False,
) -> Iterator[str]:
    """The text that follows the prompt, a piece at a time, until the model ends its document.

    A list's documents are its lines. There end-of-text stands for a line end, and the list goes on.
    """
    start = newline(tokenizer)[0] if start is None else start
    spellings = tokenizer.tokens
    if is_list:
        spellings = [spelling or b"\n" for spelling in spellings]
        prompt = [t for line in cfg.prompt.split("\n") for t in (start, *tokenizer.encode(line))]
    else:
        prompt = tokenizer.encode(cfg.prompt) or [start]  # the model needs a token to start from

    rest_of_word = b""  # if the prompt ends in a space or mid-word
    if cfg.prompt and cfg.max_new_tokens:
        prompt, rest_of_word = heal(model, prompt, start, spellings, picker(cfg))
    n_tokens = cfg.max_new_tokens - 1 if rest_of_word else cfg.max_new_tokens

    steer = Steering(spellings, penalty(cfg), rest_of_word)
    pieces = (spellings[token] for token in new_tokens(model, prompt, n_tokens, cfg, steer))
    pieces_of_text = chain([rest_of_word], takewhile(bool, pieces))  # end-of-text has no bytes
    # A character may span tokens. One that max_new_tokens cuts short is left out.
    return codecs.iterdecode(pieces_of_text, "utf-8", "ignore")


def penalty(cfg: SampleSettings) -> float:
    if cfg.repetition_penalty is not None:
        return cfg.repetition_penalty
    return REPETITION_PENALTY if cfg.temperature else 1


def picker(cfg: SampleSettings) -> Callable[[Tensor], int]:
    return partial(k2.pick_token, temperature=cfg.temperature, top_k=cfg.top_k, top_p=cfg.top_p)


def new_tokens(
    model: nn.Module, prompt: list[int], n: int, cfg: SampleSettings, steer: Steering
) -> Iterator[int]:
    use_cache = cfg.use_cache and cache_works(model)
    if has_own_generate(model):  # as Kimi has
        return model.generate(prompt, n, cfg.temperature, cfg.top_k, cfg.top_p, use_cache, steer)
    block_size = models.config_values(model)["block_size"]
    return k2.generate_tokens(model, prompt, n, picker(cfg), block_size, use_cache, steer)


def newline(tokenizer: Tokenizer) -> list[int]:
    try:
        return tokenizer.encode("\n")
    except UserError:  # its text had none
        return [0]


def write_sample(prompt: str, pieces: Iterator[str]) -> str:
    """Print the prompt and its continuation as it comes. Returns the continuation."""
    print(prompt, end="")
    written = ""
    for text in pieces:
        print(text, end="", flush=True)
        written += text
    print()
    return written


def load(out_dir: str = "", which: str = "best") -> tuple[nn.Module, Tokenizer]:
    """A run's model, on the CPU and ready to evaluate, and its tokenizer."""
    saved, model = load_run(out_dir, which)
    return model, Tokenizer.from_dict(saved.tokenizer)


def sample(cfg: SampleSettings) -> list[str]:
    """Print the samples, and return them without the prompt."""
    check_ranges(vars(cfg))
    cfg = replace(cfg, prompt=read_prompt(cfg.prompt))
    if cfg.temperature == 0 and (cfg.top_k or cfg.top_p < 1):
        note("no effect: top_k and top_p (with temperature=0)")
    saved, model = load_run(cfg.out_dir, cfg.checkpoint, cfg.model, cfg.accept_code_change)
    print(f"loaded {saved.path}", file=sys.stderr)
    tokenizer = Tokenizer.from_dict(saved.tokenizer)
    model.to(pick_device(cfg.device))
    cfg = replace(cfg, use_cache=cfg.use_cache and cache_works(model))  # to warn only once

    def write_samples(prompt: str) -> list[str]:
        samples = []
        for i in range(cfg.num_samples):
            if i:
                print("-" * 15)
            prompted = replace(cfg, prompt=prompt)
            pieces = continuation(model, tokenizer, prompted, saved.start_token, saved.is_list)
            samples.append(write_sample(prompt, pieces))
        return samples

    torch.manual_seed(cfg.seed)
    return interact(write_samples, cfg.prompt) if cfg.interactive else write_samples(cfg.prompt)


def closing_sample(run: Path, model: str, device: str, n_tokens: int, data: Dataset) -> None:
    """After training: several documents if they are short, or else a passage."""
    cfg = SampleSettings(out_dir=str(run), model=model, device=device, max_new_tokens=n_tokens)
    cfg.accept_code_change = True  # the run has settled that
    documents = finished_documents(cfg) if data.text and data.text.has_short_documents else []
    if data.text and documents:
        for document in documents:
            print(" / ".join(filter(None, document.splitlines())))
        unseen = data.text.unseen(documents)
        n_new = sum(document in unseen for document in documents)
        print(f"\n{n_new} of these {len(documents)} are not in the training text")
    else:
        [passage] = sample(cfg)
        check_sample(data, passage)


def finished_documents(cfg: SampleSettings) -> list[str]:
    """Up to N_SHOWN, since one that is empty, or does not end within the tokens, is left out."""
    saved, model = load_run(cfg.out_dir, cfg.checkpoint, cfg.model, cfg.accept_code_change)
    tokenizer = Tokenizer.from_dict(saved.tokenizer)
    eot = tokenizer.eot
    if eot is None:
        return []
    model.to(pick_device(cfg.device))
    torch.manual_seed(cfg.seed)
    steer = Steering(tokenizer.tokens, penalty(cfg))
    documents = []
    for _ in range(N_SHOWN):
        drawn = new_tokens(model, [eot], cfg.max_new_tokens, cfg, steer)
        tokens = list(takewhile(eot.__ne__, drawn))
        document = tokenizer.decode(tokens).strip()
        if document and len(tokens) < cfg.max_new_tokens:
            documents.append(document)
    return documents


if __name__ == "__main__":
    with plain_errors():
        sample(settings.from_command_line(SampleSettings, __doc__))
