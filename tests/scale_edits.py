"""Edits that a user might make to Muon or to the model, and a bare loop that trains them."""

import math

import numpy as np
import torch
import torch.nn.functional as F
from conftest import world_of
from torch import nn

from model import Kimi, LatentAttention, ModelConfig
from nanokimi import scale
from optimizer import Muon, split_parameters

VOCAB = 11


class EditedMuon(Muon):
    """With state of its own, which it replaces, and with stages that need every row."""

    def direction(self, group, params, grads, states):
        directions = super().direction(group, params, grads, states)
        for state, grad in zip(states, grads):
            state["count"] = state.get("count", 0) + 1
            state["squares"] = state.get("squares", 0) + grad.square() * state["count"]
        return [d / (state["squares"].sqrt() + 0.01) for d, state in zip(directions, states)]

    def orthogonalize(self, stack, group):
        update = super().orthogonalize(stack, group)
        return update - update.mean(1, keepdim=True)

    def apply_update(self, group, params, updates, shape):
        for p, update in zip(params, updates):
            p.sub_(group["lr"] * (p.mean(-2, keepdim=True) + update * shape[0] ** 0.5 / 4))


def k2():
    sizes = dict(n_embd=16, block_size=8, n_experts=2, experts_per_token=1)
    return Kimi(ModelConfig(vocab_size=VOCAB, **sizes))


class ValueClip(LatentAttention):
    @torch.no_grad()
    def qk_clip(self, tau):
        super().qk_clip(tau)
        self.kv_down.weight.mul_(0.999 * (tau / self.max_logit.max()).clamp(max=1))


def own_clip():
    model = k2()
    model.blocks[0].attn.__class__ = ValueClip
    return model


class Layer(nn.Module):
    """Token 0 alone visits expert 0, and nothing visits the last expert."""

    def __init__(self):
        super().__init__()
        self.norm = nn.LayerNorm(8)
        self.experts = nn.ModuleList(nn.Linear(8, 8) for _ in range(4))
        self.register_buffer("token_counts", torch.zeros(VOCAB), persistent=False)
        self.register_buffer("max_input", torch.zeros(()), persistent=False)

    def forward(self, x, *, idx):
        self.token_counts += idx.flatten().bincount(minlength=VOCAB)
        self.max_input.clamp_(min=x.detach().max())
        chosen = torch.where(idx == 0, 0, 1 + idx % 2)
        for number in chosen.unique().tolist():
            x = x + (chosen == number)[..., None] * self.experts[number](self.norm(x)).tanh()
        return x


class Bare(nn.Module):
    """No blocks and no after_step, and the head is tied to the embedding."""

    def __init__(self):
        super().__init__()
        self.table = nn.Embedding(VOCAB, 8)
        self.hidden = nn.Linear(8, 8)
        self.lm_head = nn.Linear(8, VOCAB, bias=False)
        self.lm_head.weight = self.table.weight

    def body(self, x, idx):
        return self.hidden(x).tanh()

    def forward(self, idx, targets=None):
        logits = self.lm_head(self.body(self.table(idx), idx))
        if targets is None:
            return logits, None
        return logits, F.cross_entropy(logits.flatten(0, 1).float(), targets.flatten())


class Sparse(Bare):
    """`hidden` is never used, and the last two blocks have a weight in common."""

    def __init__(self):
        super().__init__()
        self.blocks = nn.ModuleList(Layer() for _ in range(3))
        self.blocks[2].norm.weight = self.blocks[1].norm.weight

    def body(self, x, idx):
        for block in self.blocks:
            x = block(x, idx=idx)
        return x

    def after_step(self, qk_clip, balance_rate):
        stats = {name: buffer.clone() for name, buffer in self.named_buffers()}
        for buffer in self.buffers():
            buffer.zero_()
        return stats


class Shrinking(Bare):
    def after_step(self, qk_clip, balance_rate):
        self.hidden.weight.detach().mul_(torch.full((8, 1), 0.999))
        return {}


def plain_loop(cfg, make_model=k2, muon=Muon):
    """Three steps. Returns the whole weights, in full precision, and the last step's metrics."""
    world = world_of(cfg)
    torch.manual_seed(0)
    model = world.place(make_model())
    optimizer = muon(split_parameters(model), lr=cfg.learning_rate)
    optimizer = world.place_optimizer(optimizer)
    for step in range(3):
        batch = np.random.default_rng(step).integers(1, VOCAB, (5, cfg.block_size + 1))
        batch[0, 0] = step % 2  # token 0 is on one rank or on none
        for x, y in world.micro_batches(batch):
            (world.forward(x, y)[1] * len(x) / len(batch)).backward()
        metrics = {"grad_norm": scale.full(nn.utils.clip_grad_norm_(model.parameters(), math.inf))}
        optimizer.step()
        optimizer.zero_grad()
        if hasattr(model, "after_step"):
            metrics |= model.after_step(cfg.qk_clip, cfg.balance_rate)

    with torch.no_grad(), world.autocast():  # a call on its own must leave the weights sharded
        model(torch.zeros((1, 2), dtype=torch.long))
    own = {name: world.held(p) for name, p in model.named_parameters() if world.saves(p)}
    shards = world.each(lambda: own)
    weights = {}
    for name, _ in model.named_parameters():
        weights[name] = torch.cat([shard[name] for shard in shards if name in shard])
    return {name: value.detach().float().numpy() for name, value in (weights | metrics).items()}
