"""Stream text from a trained run. Only the text goes to standard output.

python sample.py                                  the newest run under out/
python sample.py --interactive                    continue each line that you type
python sample.py --out_dir=DIR --prompt="ROMEO:" --temperature=0.7
"""

import codecs
import sys
from collections.abc import Iterator
from dataclasses import dataclass, replace
from functools import partial
from itertools import chain, takewhile
from typing import ClassVar, Literal

import torch
from torch import nn

import model as k2
from data import Tokenizer
from nanokimi import settings
from nanokimi.device import pick_device
from nanokimi.errors import UserError, plain_errors
from nanokimi.plugins import models
from nanokimi.run.changes import load_run
from nanokimi.run.sampling import cache_works, has_own_generate, heal, interact, read_prompt
from nanokimi.settings.checks import check_ranges
from nanokimi.util.notes import note


@dataclass
class SampleSettings:
    out_dir: str = ""  # the run's folder ("": the newest under out/)
    checkpoint: Literal["latest", "best"] = "latest"  # best: the lowest validation loss
    prompt: str = ""  # the text to continue, or FILE:path; --start works too
    max_new_tokens: int = 500  # fewer if the model ends its document
    num_samples: int = 1  # how many continuations
    temperature: float = 0.8  # below 1 is more predictable; 0 always takes the likeliest token
    top_k: int = 0  # draw from this many likeliest tokens (0: all)
    top_p: float = 1.0  # draw from the likeliest tokens that make up this probability
    seed: int = 1337  # of the draws
    device: str = "auto"  # or "cpu", "mps", "cuda", "cuda:1"
    model: str = ""  # the model's FILE.py ("": the one that the run names)
    use_cache: bool = True  # keep the past tokens' keys and values, if the model can
    interactive: bool = False  # continue each typed line; Ctrl-C stops a sample, Ctrl-D leaves

    aliases: ClassVar = {"start": "prompt"}


def continuation(
    model: nn.Module, tokenizer: Tokenizer, cfg: SampleSettings, start: int | None = None
) -> Iterator[str]:
    """The text that follows the prompt, a piece at a time."""
    pick = partial(k2.pick_token, temperature=cfg.temperature, top_k=cfg.top_k, top_p=cfg.top_p)
    use_cache = cfg.use_cache and cache_works(model)
    start = newline(tokenizer)[0] if start is None else start

    prompt = tokenizer.encode(cfg.prompt)
    rest_of_word = b""  # if the prompt ends in a space or mid-word
    if not prompt:  # the model needs a token to start from
        prompt = [start]
    elif cfg.max_new_tokens:
        prompt, rest_of_word = heal(model, prompt, start, tokenizer.tokens, pick)
    n_tokens = cfg.max_new_tokens - 1 if rest_of_word else cfg.max_new_tokens

    if has_own_generate(model):  # as Kimi has
        tokens = model.generate(prompt, n_tokens, cfg.temperature, cfg.top_k, cfg.top_p, use_cache)
    else:
        block_size = models.config_values(model)["block_size"]
        tokens = k2.generate_tokens(model, prompt, n_tokens, pick, block_size, use_cache)
    tokens = takewhile(lambda token: token != tokenizer.eot, tokens)
    pieces = chain([rest_of_word], (tokenizer.tokens[token] for token in tokens))
    return codecs.iterdecode(pieces, "utf-8", "replace")  # a character may span two tokens


def newline(tokenizer: Tokenizer) -> list[int]:
    try:
        return tokenizer.encode("\n")
    except UserError:  # its text had none
        return [0]


def write_sample(
    model: nn.Module, tokenizer: Tokenizer, cfg: SampleSettings, start: int | None = None
) -> str:
    """Print the prompt and its continuation as it comes. Returns the continuation."""
    pieces = continuation(model.eval(), tokenizer, cfg, start)
    print(cfg.prompt, end="")
    written = ""
    for text in pieces:
        print(text, end="", flush=True)
        written += text
    print()
    return written


def load(out_dir: str = "", which: str = "latest") -> tuple[nn.Module, Tokenizer]:
    """A run's model, on the CPU and ready to evaluate, and its tokenizer."""
    saved, model = load_run(out_dir, which, k2=k2)
    return model, Tokenizer.from_dict(saved.tokenizer)


def sample(cfg: SampleSettings) -> list[str]:
    """Print the samples, and return them without the prompt."""
    check_ranges(cfg)
    cfg = replace(cfg, prompt=read_prompt(cfg.prompt))
    if cfg.temperature == 0 and (cfg.top_k or cfg.top_p < 1):
        note("no effect: top_k and top_p (with temperature=0)")
    saved, model = load_run(cfg.out_dir, cfg.checkpoint, cfg.model, k2)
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
            samples.append(write_sample(model, tokenizer, prompted, saved.start_token))
        return samples

    torch.manual_seed(cfg.seed)
    return interact(write_samples, cfg.prompt) if cfg.interactive else write_samples(cfg.prompt)


if __name__ == "__main__":
    with plain_errors():
        sample(settings.from_command_line(SampleSettings, __doc__))
