"""What the tests of both export formats share."""

import random
from dataclasses import asdict

import pytest
import torch

from data import tokenizer as tokenizers
from model import Kimi, ModelConfig
from nanokimi.errors import UserError
from nanokimi.run import checkpoint, probe

WORDS = [*"ab1_,.' \n\t\r\x1c\x85\xa0é\u0301天，。कि🙂\0Ġ"]
WORDS += ["aaa", "  ", " the", "'ll", " .", "<|endoftext|>"]
draw = random.Random(0)
TEXTS = ["", *WORDS, *("".join(draw.choices(WORDS, k=30)) for _ in range(400))]
SMALL = dict(
    block_size=32, n_layer=2, n_head=2, n_embd=16, q_rank=0, n_dense_layers=1, n_experts=4,
    experts_per_token=2,
)  # fmt: skip
SHAPES = {
    "defaults": {},
    "top-2": SMALL,
    "top-1": SMALL | dict(experts_per_token=1),
    "query rank": SMALL | dict(q_rank=6, experts_per_token=3, rope_theta=50.0),
    "dense": SMALL | dict(n_experts=0),
    "dense, query rank": SMALL | dict(n_experts=0, q_rank=8),
    "one expert": SMALL | dict(n_experts=1, experts_per_token=1),
    "odd experts": SMALL | dict(expert_dim=7, n_dense_layers=0),
    "odd stream": SMALL | dict(n_embd=17, head_dim=10, rope_dim=6, kv_rank=6, expert_dim=8),
}


def random_model(tokenizer, **shape):
    """Large weights, norm gains and router biases: a fresh model's zeros would hide mistakes."""
    torch.manual_seed(0)
    model = Kimi(ModelConfig(vocab_size=tokenizer.vocab_size, **shape)).eval()
    for name, tensor in model.state_dict().items():
        mean = float(tensor.ndim == 1 and not name.endswith("bias"))
        tensor.normal_(mean, 0.3 if tensor.ndim == 1 else 1.5 * tensor.size(-1) ** -0.5)
    return model


def save(run, model, tokenizer, step=1):
    meta = dict(step=step, best={"step": 1}, settings={"seed": 0}, tokenizer=tokenizer.to_dict())
    meta["model"] = asdict(model.config)
    tokens = probe.fixed_tokens(model.config.vocab_size, model.config.block_size)
    logits = probe.logits_of(model, torch.tensor([tokens]))[0]
    meta["probe"] = asdict(probe.of_logits(tokens, logits))
    checkpoint.save(run, meta, model.state_dict(), {})
    return str(run)


def gpt2():
    try:
        return tokenizers.load_gpt2()
    except UserError as error:
        pytest.skip(f"needs a network: {error}")


TOKENIZERS = {
    "char": lambda: tokenizers.char_tokenizer(WORDS, has_eot=False),
    "char, two documents": lambda: tokenizers.char_tokenizer(WORDS, has_eot=True),
    "byte": tokenizers.byte_tokenizer,
    "bpe": lambda: tokenizers.bpe_tokenizer(TEXTS[::2], 700),
    "gpt2": gpt2,
}
