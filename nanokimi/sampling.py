"""Before a sample: ask for the prompt, check the model's cache, and heal the prompt's end."""

import inspect
import sys
from collections.abc import Callable
from contextlib import suppress
from pathlib import Path

import torch
from torch import Tensor, nn

from nanokimi.decoding import read_text
from nanokimi.errors import UserError
from nanokimi.notes import note
from nanokimi.plugins import models
from nanokimi.run.probe import fixed_tokens

PROMPT_TOKENS = 4
CACHED_TOKENS = 4
TOLERANCE = 1e-3  # of the largest logit
MOST_HEALED = 8  # tokens at the end of a prompt


def interact(write_samples: Callable[[str], list[str]], first_prompt: str) -> list[str]:
    """Continue each line of the input until that ends. Returns the samples that were finished."""
    marker = ""
    if sys.stdin.isatty() and sys.stdout.isatty():
        marker = "> "
        print("Type a line to continue. Ctrl-C stops a sample, and Ctrl-D leaves.", file=sys.stderr)
        with suppress(ImportError):  # Windows edits lines without it
            import readline  # noqa: F401  # it gives input() the arrow keys and a history
    waiting = [first_prompt] if first_prompt else []
    samples = []
    while True:
        try:
            samples += write_samples(waiting.pop() if waiting else input(marker))
        except KeyboardInterrupt:
            print(flush=True)
        except UserError as error:  # such as a character that the vocabulary lacks
            print(f"error: {error}", file=sys.stderr)
        except EOFError:
            print(end="\n" if marker else "")
            return samples


def read_prompt(prompt: str) -> str:
    """FILE:path stands for that file's text, as in nanoGPT."""
    if prompt.startswith("FILE:"):
        path = Path(prompt.removeprefix("FILE:")).expanduser()
        if not path.is_file():
            raise UserError(f"cannot read the prompt: {path} is no file. Check the path.")
        return read_text(path)
    return prompt


def has_own_generate(model: nn.Module) -> bool:
    """One like Kimi's. nanoGPT's method of that name takes and gives other things."""
    generate = getattr(model, "generate", None)
    return callable(generate) and "steer" in inspect.signature(generate).parameters


def takes_cache(model: nn.Module) -> bool:
    return "cache" in inspect.signature(model.forward).parameters and hasattr(model, "blocks")


@torch.inference_mode()
def cached_logits(model: nn.Module, idx: Tensor) -> Tensor:
    """As a sample gets them: for a prompt at once, and then a token at a time."""
    length = idx.size(1)
    n_prompt = max(1, length - CACHED_TOKENS)
    cache: list[list] = [[] for _ in model.blocks]  # type: ignore[union-attr]
    pieces = [model(idx[:, :n_prompt], cache=cache)[0]]
    for position in range(n_prompt, length):
        pieces.append(model(idx[:, position : position + 1], cache=cache)[0])
    return torch.cat(pieces, 1)


@torch.inference_mode()
def cache_works(model: nn.Module) -> bool:
    """Whether it has a cache, and gives the same logits with it as without."""
    if not takes_cache(model):
        return False
    config = models.config_values(model)
    length = min(config["block_size"], PROMPT_TOKENS + CACHED_TOKENS)
    device = next(model.parameters()).device
    idx = torch.tensor([fixed_tokens(config["vocab_size"], length)], device=device)
    expected = model(idx)[0].float()
    difference = (cached_logits(model, idx) - expected).abs().max()
    if difference <= TOLERANCE * expected.abs().max():
        return True
    note(
        f"the model's cached and uncached logits disagree, by up to {difference:.2g}: sampling "
        "without the cache. Does every attention use it? --use_cache=false skips this check"
    )
    return False


@torch.inference_mode()
def heal(
    model: nn.Module,
    prompt: list[int],
    start: int,
    token_bytes: list[bytes],
    pick: Callable[[Tensor], int],
) -> tuple[list[int], bytes]:
    """Token healing: the prompt's tokens with their end drawn again, and the bytes that this adds.

    A model has seen " lights" as one token, and never " " or " lig" before the rest of it. So
    step back, and draw among the tokens that begin with what was typed.
    """
    block_size = models.config_values(model)["block_size"]
    choices = []  # (how many of the prompt's tokens stay, the token after them)
    for n_kept in range(max(0, len(prompt) - min(MOST_HEALED, block_size)), len(prompt)):
        typed = b"".join(token_bytes[token] for token in prompt[n_kept:])
        choices += [(n_kept, i) for i, text in enumerate(token_bytes) if text.startswith(typed)]
    if len(choices) < 2:
        return prompt, b""

    # A choice is as likely as the tokens that stay, and then its own.
    first = choices[0][0]
    context = prompt[:-1] if first else [start, *prompt[:-1]]
    idx = torch.tensor([context[-block_size:]], device=next(model.parameters()).device)
    log_probs = model(idx)[0][0, first - len(prompt) :].float().log_softmax(-1).cpu()
    scores = []
    for n_kept, token in choices:
        tokens = [*prompt[first:n_kept], token]
        scores.append(log_probs[range(len(tokens)), tokens].sum())

    n_kept, token = choices[pick(torch.stack(scores))]
    n_typed = sum(len(token_bytes[i]) for i in prompt[n_kept:])
    return [*prompt[:n_kept], token], token_bytes[token][n_typed:]
