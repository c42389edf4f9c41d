"""A recall task, to see what a delta layer forgets and latent attention keeps.

python docs/k3_recall.py                          redraws docs/images/k3_recall.png
python docs/k3_recall.py --head_dim=32            a state four times as large

One attention layer reads a list of pairs, each a key and its value. Then come the keys again,
shuffled, and for each it must name the value. The lists are new every time.
"""

import sys
from dataclasses import dataclass
from pathlib import Path

sys.path.insert(0, str(Path(__file__).resolve().parents[1]))

# ruff: noqa: E402
import torch
import torch.nn.functional as F
from torch import Tensor, nn

from config.models.k3 import DeltaAttention, GatedAttention, ModelConfig
from docs.drawing import IMAGES, panels
from model import rope_turns
from nanokimi import plots, settings
from nanokimi.errors import UserError, plain_errors
from nanokimi.settings import checks
from optimizer import create_optimizer

SYMBOLS = 128  # keys, and as many values
BLANK = SYMBOLS  # in a question, where the value would be
LENGTHS = (4, 8, 16, 32, 64, 128)  # pairs in a list


@dataclass
class RecallSettings:
    to: str = IMAGES  # the folder for the picture
    head_dim: int = 16  # of the one head; the delta layer's state is head_dim x head_dim
    max_iters: int = 900  # training steps for each layer
    seed: int = 1337  # of the weights and the lists


class Recaller(nn.Module):
    """A pair is one token, so that one layer is enough and no other can help it."""

    def __init__(self, attention: type[nn.Module], head_dim: int) -> None:
        super().__init__()
        self.config = ModelConfig(vocab_size=SYMBOLS, n_head=1, head_dim=head_dim).resolved()
        C = self.config.n_embd
        self.keys = nn.Embedding(SYMBOLS, C // 2)
        self.values = nn.Embedding(SYMBOLS + 1, C // 2)
        self.attn = attention(self.config)
        if isinstance(self.attn, DeltaAttention):  # here a token's neighbours are only noise
            self.attn.conv.data[:] = torch.tensor([0, 0, 0, 1])
        self.head = nn.Linear(C, SYMBOLS, bias=False)

    def forward(self, keys: Tensor, values: Tensor, questions: Tensor) -> Tensor:
        """Each argument is (B, pairs). Returns the answers' logits, (B, pairs, SYMBOLS)."""
        keys = torch.cat([keys, questions], 1)
        values = F.pad(values, (0, questions.size(1)), value=BLANK)
        x = torch.cat([self.keys(keys), self.values(values)], -1)
        no_rotation = rope_turns(torch.zeros(x.size(1)), self.config)
        return self.head(self.attn(x, no_rotation)[:, -questions.size(1) :])


def random_lists(batch_size: int, length: int) -> tuple[Tensor, Tensor, Tensor]:
    """Keys, values, and the order in which the pairs are asked for."""
    keys = torch.rand(batch_size, SYMBOLS).argsort()[:, :length]  # no key twice
    values = torch.randint(SYMBOLS, (batch_size, length))
    return keys, values, torch.rand(batch_size, length).argsort()


def trained(cfg: RecallSettings, attention: type[nn.Module]) -> Recaller:
    torch.manual_seed(cfg.seed)
    model = Recaller(attention, cfg.head_dim)
    optimizer = create_optimizer(model, learning_rate=0.02, weight_decay=0.03, momentum=0.85)
    for step in range(cfg.max_iters):
        progress = step / cfg.max_iters
        for group in optimizer.param_groups:
            group["lr"] = 0.02 * min(1, 2 * (1 - progress))
        lengths = LENGTHS[: 1 + int(2 * len(LENGTHS) * progress)]  # short lists come first
        length = lengths[step % len(lengths)]
        keys, values, order = random_lists(512 // length, length)
        logits = model(keys, values, keys.gather(1, order))
        F.cross_entropy(logits.flatten(0, 1), values.gather(1, order).flatten()).backward()
        optimizer.step()
        optimizer.zero_grad()
    return model.eval()


@torch.no_grad()
def accuracy(model: Recaller, length: int) -> Tensor:
    """The percentage of right answers for each place in the list, (length,)."""
    keys, values, order = random_lists(512, length)
    answers = model(keys, values, keys.gather(1, order)).argmax(-1)
    return 100 * (answers.gather(1, order.argsort()) == values).float().mean(0)


def main(cfg: RecallSettings) -> None:
    checks.check_ranges(vars(cfg))
    if cfg.max_iters < 1 or cfg.head_dim not in range(4, 129, 2):
        raise UserError("max_iters must be 1 or more, and head_dim an even number from 4 to 128")
    Path(cfg.to).mkdir(parents=True, exist_ok=True)
    figure, (by_length, by_place) = panels(2, sharey=True)
    for label, attention in [("delta layer", DeltaAttention), ("latent attention", GatedAttention)]:
        model = trained(cfg, attention)
        results = {length: accuracy(model, length) for length in LENGTHS}
        by_length.semilogx(LENGTHS, [r.mean() for r in results.values()], "o-", label=label)
        by_place.plot(range(1, 65), results[64], ".-")
        print(f"{label}:", ", ".join(f"{r.mean():.0f}% of {n}" for n, r in results.items()))
    by_length.set(xlabel="pairs in the list", ylabel="values recalled (%)", ylim=(0, 103))
    by_length.set_xticks(LENGTHS, map(str, LENGTHS))
    by_length.minorticks_off()
    by_length.legend()
    by_place.set(xlabel="place in a list of 64, oldest first")
    plots.save(figure, Path(cfg.to, "k3_recall.png"))


if __name__ == "__main__":
    with plain_errors():
        main(settings.from_command_line(RecallSettings, __doc__))
