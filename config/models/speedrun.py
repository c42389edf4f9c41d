"""K2 with the tricks that pay on a CPU: --model=speedrun. See docs/speedrun.md.

A small transformer spends most of a short run on two things that a lookup does at once: recalling
what follows a few tokens in the training text, and finding what followed them in the context.
With every trick turned off, this is model.py.
Letters in the shapes: B batch, T positions, C n_embd, N orders (the n of each kind of n-gram).
"""

import sys
from dataclasses import dataclass
from typing import ClassVar

import numpy as np
import torch
import torch.nn.functional as F
from torch import Tensor, nn

from model import Kimi, rope_turns
from model import ModelConfig as K2Config

PRIME = 2**31 - 1  # hashes stay below it, so that their products fit in 64 bits
MULTIPLIER = 1_103_515_245
MAX_ORDER = 64
MAX_COUNTED = 2**22  # tokens. A longer text is not passed over often enough to be memorised


@dataclass(kw_only=True)
class ModelConfig(K2Config):
    # A run fits most of these to its text, in nanokimi/settings/sizes.py, unless you give them.
    ngram_orders: tuple[int, ...] = (2, 3)  # lengths of the n-grams that get embeddings ([]: off)
    ngram_rows: int = 2**18  # in the table that they are hashed into
    ngram_dim: int = 0  # width of a row; the orders' rows are then projected (0: n_embd, summed)
    ngram_resets: tuple[int, ...] = ()  # steps after which the table is emptied
    ngram_dropout: float = 0.0  # an n-gram that recurs this often is dropped half the time (0: off)
    copy_orders: tuple[int, ...] = (1, 2, 3, 5)  # lengths that are sought in the context ([]: off)
    attention_window: int = 64  # attention stays within windows of so many tokens (0: off)

    # A run cannot go on from weights that were trained with another value for one of these.
    fixed_settings: ClassVar = {
        "ngram_orders",
        "ngram_rows",
        "ngram_dim",
        "ngram_resets",
        "ngram_dropout",
        "copy_orders",
    }

    def __post_init__(self) -> None:
        super().__post_init__()
        check_tricks(self)

    def unused_settings(self) -> dict[str, str]:
        """Those that the others leave without effect, each with the reason."""
        if self.ngram_orders:
            return {}
        names = ["ngram_rows", "ngram_dim", "ngram_resets", "ngram_dropout"]
        return dict.fromkeys(names, "ngram_orders=[]")


def ngram_hashes(tokens: Tensor, orders: tuple[int, ...]) -> Tensor:
    """For each order n, a hash of the n tokens that end at each position: (N, B, T)."""
    hashes = [torch.zeros_like(tokens)]
    earlier = tokens + 1  # 0 stands for what is before the first token
    for _ in range(max(orders)):
        hashes.append((hashes[-1] + earlier) * MULTIPLIER % PRIME)
        earlier = F.pad(earlier[:, :-1], (1, 0))
    return torch.stack([hashes[n] for n in orders])


class NgramMemory(nn.Module):
    """An embedding for the last few tokens together, as in Engram (arXiv 2601.07372)."""

    counts: Tensor  # (rows,): how often the training text uses each row
    step: Tensor  # how many it has been trained for

    def __init__(self, config: ModelConfig) -> None:
        super().__init__()
        self.orders = config.ngram_orders
        self.dropout = config.ngram_dropout
        self.resets = config.ngram_resets
        # With sparse gradients a step touches only the rows that it has read.
        zeros = torch.zeros(config.ngram_rows, config.ngram_dim or config.n_embd)
        self.table = nn.Embedding.from_pretrained(zeros, freeze=False, sparse=True)
        joined = len(self.orders) * config.ngram_dim
        self.up = nn.Linear(joined, config.n_embd, bias=False) if joined else None
        if self.resets:
            self.register_buffer("step", torch.zeros((), dtype=torch.long))
        if self.dropout:
            self.register_buffer("counts", torch.zeros(config.ngram_rows, dtype=torch.long))

    def rows(self, tokens: Tensor) -> Tensor:
        return ngram_hashes(tokens, self.orders) % self.table.num_embeddings

    def count(self, text: np.ndarray) -> None:
        tokens = torch.from_numpy(text[None, :MAX_COUNTED].astype(np.int64))
        counts = self.rows(tokens).flatten().bincount(minlength=len(self.counts))
        self.counts += counts.to(self.counts.device)  # fine-tuning adds to the earlier text's

    def forward(self, tokens: Tensor) -> Tensor:
        rows = self.rows(tokens)  # (N, B, T)
        embeddings = self.table(rows)  # (N, B, T, C or ngram_dim)
        if self.dropout:
            embeddings = embeddings * self.keep(rows)[..., None]
        if self.up is None:
            return embeddings.sum(0)
        return self.up(torch.cat(embeddings.unbind(), -1))

    # From the second pass on, a rare n-gram's row holds the answer to this very position, and
    # the model would learn to trust it. Either of these two methods prevents that.

    def keep(self, rows: Tensor) -> Tensor:
        """The rarer an n-gram is, the more often it is dropped."""
        repeats = (self.counts[rows] - 1).clamp(min=0)
        keep = repeats / (repeats + self.dropout)
        return torch.rand_like(keep) < keep if self.training else keep

    @torch.no_grad()
    def reset_if_due(self) -> None:
        """Each pass fills the table anew, while the rest of the model goes on learning."""
        self.step += 1
        if int(self.step) in self.resets:
            self.table.weight.zero_()

    def skip_resets_if_trained(self) -> None:
        """Fine-tuning keeps the table, even if the first run stopped before its last reset."""
        if self.step > 0:
            self.step.fill_(max(self.resets))


class CopyHead(nn.Module):
    """An induction head that need not be learnt: "... A B ... A" suggests B.

    Only the search is fixed. How far to trust a suggestion is learnt, and starts at zero.
    """

    adamw_keywords = ("trust",)  # a row for each order, not a hidden matrix

    def __init__(self, config: ModelConfig) -> None:
        super().__init__()
        self.orders = config.copy_orders
        self.embed = nn.Embedding(len(self.orders) + 1, config.n_embd)  # by how many orders match
        self.trust = nn.Linear(config.n_embd, len(self.orders))
        for parameter in self.parameters():
            nn.init.zeros_(parameter)

    def search(self, tokens: Tensor) -> Tensor:
        """The token that followed each n-gram the last time that it came, or -1: (B, T, N)."""
        hashes = ngram_hashes(tokens, self.orders)
        # A stable sort puts each n-gram right after its previous occurrence.
        hashes, positions = hashes.sort(stable=True)
        previous, current = positions[..., :-1], positions[..., 1:]
        following = tokens.roll(-1, 1).expand_as(hashes).gather(2, previous)
        following = following.masked_fill(hashes[..., :-1] != hashes[..., 1:], -1)
        return torch.full_like(hashes, -1).scatter(2, current, following).permute(1, 2, 0)

    def forward(self, x: Tensor, logits: Tensor, suggestions: Tensor) -> Tensor:
        """Raise the logits of the suggested tokens."""
        bonus = self.trust(x) * (suggestions >= 0)  # (B, T, N)
        return logits.scatter_add(2, suggestions.clamp(min=0), bonus)


class Model(Kimi):
    def __init__(self, config: ModelConfig) -> None:
        super().__init__(config)
        self.window = config.attention_window or sys.maxsize
        self.memory = NgramMemory(config) if config.ngram_orders else None
        self.copy = CopyHead(config) if config.copy_orders else None

    def before_training(self, text: np.ndarray) -> None:
        """A run calls this once, on the clock, with the tokens of its training split."""
        if self.memory and self.memory.dropout:
            self.memory.count(text)
        if self.memory and self.memory.resets:
            self.memory.skip_resets_if_trained()

    def after_step(self, qk_clip: float, balance_rate: float) -> dict[str, Tensor]:
        if self.memory and self.memory.resets:
            self.memory.reset_if_due()
        return super().after_step(qk_clip, balance_rate)

    def forward(
        self, idx: Tensor, targets: Tensor | None = None, cache: list[list[Tensor]] | None = None
    ) -> tuple[Tensor, Tensor | None]:
        T = idx.size(1)
        tokens = self.remember(idx, cache) if cache else idx  # the whole context

        x = self.embed(idx)  # (B, T, C)
        if self.memory:
            x = x + self.memory(tokens)[:, -T:]
        if self.copy:
            suggestions = self.copy.search(tokens)[:, -T:]
            x = x + self.copy.embed((suggestions >= 0).sum(-1))
        x = self.dropout(x)

        x = self.run_cached(x, tokens.size(1) - T, cache) if cache else self.run_windows(x)
        x = self.norm(x)
        logits = self.head(x)
        if self.copy:
            logits = self.copy(x, logits, suggestions)

        if targets is None:
            return logits, None
        loss = F.cross_entropy(logits.flatten(0, 1).float(), targets.flatten(), ignore_index=-1)
        return logits, loss

    def run_windows(self, x: Tensor) -> Tensor:
        """The lookups see the whole context. The blocks take each window of it as a sequence."""
        B, T, C = x.shape
        window = min(self.window, T)
        x = F.pad(x, (0, 0, 0, -T % window))
        x = self.run_blocks(x.view(-1, window, C))
        return x.view(B, -1, C)[:, :T]

    def run_blocks(
        self, x: Tensor, start: int = 0, cache: list[list[Tensor]] | None = None
    ) -> Tensor:
        positions = torch.arange(start, start + x.size(1), device=x.device)
        turns = rope_turns(positions, self.config)
        for i, block in enumerate(self.blocks):
            x = block(x, turns, cache[i] if cache else None)
        return x

    # A first reading can skip the rest of this class, which is for sampling.

    def remember(self, idx: Tensor, cache: list[list[Tensor]]) -> Tensor:
        """The lookups need the earlier tokens, which the cache keeps after the blocks' entries."""
        if len(cache) > len(self.blocks):
            if idx.size(1) > 1:
                raise ValueError("a cache that holds tokens takes one more at a time")
            idx = torch.cat([*cache.pop(), idx], 1)
        cache.append([idx])
        return idx

    def run_cached(self, x: Tensor, n_cached: int, cache: list[list[Tensor]]) -> Tensor:
        """As run_windows, for a prompt or one more token. A new window empties the latents."""
        start = n_cached % self.window
        outputs = []
        for piece in x.split(self.window, 1):
            if start == 0:
                cache[:-1] = [[] for _ in self.blocks]
            outputs.append(self.run_blocks(piece, start, cache))
        return torch.cat(outputs, 1)


def check_tricks(config: ModelConfig) -> None:
    for name in ("ngram_orders", "copy_orders"):
        orders = getattr(config, name)
        in_range = all(type(n) is int and 1 <= n <= MAX_ORDER for n in orders)
        if not in_range or len(set(orders)) < len(orders):
            raise ValueError(
                f"{name} must list different whole numbers from 1 to {MAX_ORDER}, as in [2,3], "
                f"not {list(orders)}"
            )
    if not all(type(step) is int and step > 0 for step in config.ngram_resets):
        raise ValueError(
            f"ngram_resets must list steps, as in [100,200], not {list(config.ngram_resets)}"
        )
    lowest_values = {"ngram_rows": 1, "ngram_dim": 0, "ngram_dropout": 0, "attention_window": 0}
    for name, lowest in lowest_values.items():
        if not lowest <= getattr(config, name) <= PRIME:
            raise ValueError(
                f"{name} must be from {lowest} to {PRIME:,}, not {getattr(config, name)}"
            )
