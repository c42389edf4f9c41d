"""Kimi K2 in small: latent attention, routed experts and QK-Clip. Imports torch alone.

The architecture is DeepSeek-V3's (arXiv 2412.19437); QK-Clip is from the Kimi K2 report
(arXiv 2507.20534). Letters in the shapes: B batch, T positions, C n_embd, H heads, D head_dim,
E experts, K experts per token, and N = B * T tokens.
"""

from collections.abc import Callable, Iterator
from dataclasses import dataclass, replace
from functools import partial

import torch
import torch.nn.functional as F
from torch import Tensor, nn


@dataclass(kw_only=True)
class ModelConfig:
    vocab_size: int
    block_size: int = 64  # the context, in tokens
    n_layer: int = 2  # transformer blocks
    n_head: int = 2  # attention heads
    n_embd: int = 64  # width of the residual stream
    head_dim: int = 0  # width of a head's queries, keys and values (0: n_embd / n_head)
    rope_dim: int = 0  # how much of a query or key is rotary (0: half of head_dim)
    kv_rank: int = 0  # width of the latent that keys and values come from (0: n_embd / 2)
    q_rank: int = 0  # width of a latent for the queries, as in K2 (0: none, as in Moonlight)
    rope_theta: float = 1000.0  # base of the rotary frequencies
    mlp_dim: int = 0  # hidden width of a dense layer (0: 2 * n_embd)
    n_dense_layers: int = 1  # layers that come before the expert layers
    n_experts: int = 4  # routed experts in a layer (0: a dense model)
    experts_per_token: int = 2  # how many of them a token visits
    expert_dim: int = 0  # hidden width of an expert, the shared one too (0: n_embd / 2)
    dropout: float = 0.0  # on the embeddings and on what each sublayer adds
    embed_std: float = 0.2  # size of the initial embeddings

    def resolved(self) -> "ModelConfig":
        """A copy with the widths that were left at 0 filled in."""
        head_dim = self.head_dim or self.n_embd // self.n_head
        return replace(
            self,
            head_dim=head_dim,
            rope_dim=self.rope_dim or max(2, head_dim // 4 * 2),
            kv_rank=self.kv_rank or self.n_embd // 2,
            mlp_dim=self.mlp_dim or self.n_embd * 2,
            expert_dim=self.expert_dim or self.n_embd // 2,
        )

    def __post_init__(self) -> None:
        check_sizes(self)


class RMSNorm(nn.Module):
    def __init__(self, dim: int) -> None:
        super().__init__()
        self.weight = nn.Parameter(torch.ones(dim))

    def forward(self, x: Tensor) -> Tensor:
        return F.rms_norm(x, self.weight.shape, self.weight.to(x.dtype), eps=1e-6)


def rope_turns(positions: Tensor, config: ModelConfig) -> Tensor:
    """The cosine and sine of the angle by which each pair of a head rotates: (2, T, 1, D / 2)."""
    pairs = torch.arange(0, config.rope_dim, 2, device=positions.device)
    frequency = config.rope_theta ** (-pairs / config.rope_dim)
    # A head is [content | rotary]. The content pairs have frequency 0: they ignore position.
    frequency = F.pad(frequency, ((config.head_dim - config.rope_dim) // 2, 0))
    angle = positions[:, None, None] * frequency
    return torch.stack([angle.cos(), angle.sin()])


def rope(x: Tensor, turns: Tensor) -> Tensor:
    """Rotate each pair (a, b) of adjacent channels of x, which is (B, T, H, D)."""
    cos, sin = turns.repeat_interleave(2, -1)  # (T, 1, D)
    a, b = x.unflatten(-1, (-1, 2)).unbind(-1)
    quarter_turn = torch.stack([-b, a], -1).flatten(-2)
    return (x * cos + quarter_turn * sin).to(x.dtype)


class LatentAttention(nn.Module):
    """MLA: all heads unpack their keys and values from one small latent for each token."""

    max_logit: Tensor  # (H,): each head's largest since the last step, for QK-Clip
    q_exponents: Tensor
    kv_exponents: Tensor

    def __init__(self, config: ModelConfig) -> None:
        super().__init__()
        C, H, D = config.n_embd, config.n_head, config.head_dim
        self.n_head = H
        self.head_dim = D
        self.rope_dim = config.rope_dim
        self.content_dim = D - config.rope_dim
        self.kv_rank = config.kv_rank
        # Without a q_rank, q_up is the whole query projection.
        self.q_down = nn.Linear(C, config.q_rank, bias=False) if config.q_rank else nn.Identity()
        self.q_norm = RMSNorm(config.q_rank) if config.q_rank else nn.Identity()
        self.q_up = nn.Linear(config.q_rank or C, H * D, bias=False)
        self.kv_down = nn.Linear(C, config.kv_rank + config.rope_dim, bias=False)
        self.kv_norm = RMSNorm(config.kv_rank)
        self.kv_up = nn.Linear(config.kv_rank, H * (self.content_dim + D), bias=False)
        self.out = nn.Linear(H * D, C, bias=False)
        nn.init.zeros_(self.out.weight)  # every block starts as the identity

        # QK-Clip shrinks a head's logits by a factor gamma: its queries and its keys each by its
        # square root. But all heads share the rotary key, so there the query takes all of it.
        q_exponents = [0.5] * self.content_dim + [1.0] * self.rope_dim
        kv_exponents = [0.5] * self.content_dim + [0.0] * D  # a head's rows are [key | value]
        self.register_buffer("q_exponents", torch.tensor(q_exponents), persistent=False)
        self.register_buffer("kv_exponents", torch.tensor(kv_exponents), persistent=False)
        self.register_buffer("max_logit", torch.zeros(H), persistent=False)

    def forward(self, x: Tensor, turns: Tensor, cache: list[Tensor] | None = None) -> Tensor:
        B, T, _ = x.shape
        H, D = self.n_head, self.head_dim

        q = self.q_up(self.q_norm(self.q_down(x))).view(B, T, H, D)
        q = rope(q, turns)

        # Compress the token to a latent, and one rotary key that all heads share.
        latent, k_rope = self.kv_down(x).split([self.kv_rank, self.rope_dim], -1)
        latent = self.kv_norm(latent)  # (B, T, kv_rank)
        rotary_turns = turns[..., self.content_dim // 2 :]
        k_rope = rope(k_rope[:, :, None], rotary_turns)  # (B, T, 1, rotary)

        # When generating, these two are all that a past token leaves behind.
        if cache:  # it is empty until the prompt has been read
            latent = torch.cat([cache[0], latent], 1)
            k_rope = torch.cat([cache[1], k_rope], 1)
        if cache is not None:
            cache[:] = latent, k_rope

        # Unpack each head's keys and values.
        kv = self.kv_up(latent).unflatten(-1, (H, -1))  # (B, T, H, content + value)
        k_content, v = kv.split([self.content_dim, D], -1)
        k = torch.cat([k_content, k_rope.expand(-1, -1, H, -1)], -1)
        if self.content_dim % 8:  # CUDA's fused attention needs v to start at a multiple of 8
            v = v.clone()

        q, k, v = q.transpose(1, 2), k.transpose(1, 2), v.transpose(1, 2)  # (B, H, T, D)
        y = F.scaled_dot_product_attention(q, k, v, is_causal=T > 1)
        if self.training and cache is None:
            self.max_logit.clamp_(min=largest_logits(q, k))  # a running maximum
        return self.out(y.transpose(1, 2).flatten(2))

    def qk_clip_factors(self, tau: float) -> dict[Tensor, Tensor]:
        """A factor for each row of the weights, which brings a logit above tau down to tau."""
        gamma = torch.div(tau, self.max_logit).clamp(max=1)[:, None]  # (H, 1)
        return {
            self.q_up.weight: (gamma**self.q_exponents).view(-1, 1),
            self.kv_up.weight: (gamma**self.kv_exponents).view(-1, 1),
        }

    @torch.no_grad()
    def qk_clip(self, tau: float) -> None:
        """To change the rule, edit qk_clip_factors: a caller that holds the weights uses that."""
        for weight, factors in self.qk_clip_factors(tau).items():
            weight.mul_(factors)


def swiglu(x: Tensor, gate: Tensor, up: Tensor, down: Tensor) -> Tensor:
    return (F.silu(x @ gate.mT) * (x @ up.mT)) @ down.mT


class SwiGLU(nn.Module):
    """One feed-forward network or, with `stack`, the weights of that many."""

    def __init__(self, dim: int, hidden: int, *stack: int) -> None:
        super().__init__()
        bound = dim**-0.5  # as nn.Linear does
        self.gate = nn.Parameter(torch.empty(*stack, hidden, dim).uniform_(-bound, bound))
        self.up = nn.Parameter(torch.empty(*stack, hidden, dim).uniform_(-bound, bound))
        self.down = nn.Parameter(torch.zeros(*stack, dim, hidden))

    def weights(self) -> tuple[Tensor, Tensor, Tensor]:
        return self.gate, self.up, self.down

    def forward(self, x: Tensor, *expert_weights: Tensor) -> Tensor:
        """For a stack, the caller passes the weights of the experts that are to run."""
        gate, up, down = expert_weights or self.weights()
        return swiglu(x, gate, up, down)


class MoE(nn.Module):
    """Every token passes through the shared expert and through K routed ones."""

    router_bias: Tensor  # (E,): moved by balance(), not by gradients
    load: Tensor  # (E,): each expert's tokens since the last step

    def __init__(self, config: ModelConfig) -> None:
        super().__init__()
        C, E = config.n_embd, config.n_experts
        self.top_k = config.experts_per_token
        self.router = nn.Linear(C, E, bias=False)
        self.experts = SwiGLU(C, config.expert_dim, E)
        self.shared = SwiGLU(C, config.expert_dim)
        self.register_buffer("router_bias", torch.zeros(E))
        self.register_buffer("load", torch.zeros(E, dtype=torch.long), persistent=False)

    def route(self, x: Tensor) -> tuple[Tensor, Tensor]:
        """Each token's experts and their weights, both (N, K)."""
        with no_autocast(x):  # rounding would tie the scores
            scores = F.linear(x.float(), self.router.weight.float()).sigmoid()  # (N, E)
        chosen = (scores.detach() + self.router_bias).topk(self.top_k).indices
        weights = scores.gather(1, chosen)  # the bias picks, but does not weigh
        # Make them sum to sqrt(K), so that K unrelated outputs add up to about the size of one.
        if self.top_k > 1:  # a lone weight would always be 1, and the router would never learn
            total = weights.sum(1, keepdim=True) + 1e-20
            weights = weights / total * self.top_k**0.5
        return chosen, weights

    def forward(self, x: Tensor) -> Tensor:
        shape = x.shape
        x = x.flatten(0, 1)  # (N, C)
        chosen, weights = self.route(x)
        chosen = chosen.flatten()  # (N * K,): assignment i is token i // K's
        weights = weights.flatten()
        counts = torch.zeros_like(self.load).index_add_(0, chosen, torch.ones_like(chosen))
        if self.training:
            self.load += counts

        # Sort the assignments by expert, run the experts, and add each result to its token.
        order = chosen.argsort(stable=True)
        token = order // self.top_k
        y = self.run_experts(x.index_select(0, token), counts)  # (N * K, C)
        y = y * weights.index_select(0, order)[:, None]
        y = self.shared(x).to(y.dtype).index_add(0, token, y)  # (N, C)
        return y.to(x.dtype).view(shape)

    def balance(self, rate: float) -> None:
        """Nudge the bias of idle experts up and of busy ones down. No auxiliary loss needed."""
        nudge = (self.load.mean(dtype=torch.float32) - self.load).sign()
        self.router_bias.add_(nudge - nudge.mean(), alpha=rate)

    # A first reading can skip the rest of this class: speed and half precision.

    def run_experts(self, x: Tensor, counts: Tensor) -> Tensor:
        """x holds expert 0's tokens, then expert 1's, and so on."""
        if not x.is_cpu or torch.compiler.is_compiling():
            # A GPU would stall to tell Python the counts, so no shape may depend on them.
            n_tiles = 8 * len(counts)  # more would waste less on padding, and copy more weights
            return run_padded(self.experts, x, counts, (len(x) + n_tiles - 1) // n_tiles)
        outputs = []
        for tokens, *weights in zip(x.split(counts.tolist()), *self.experts.weights()):
            if len(tokens):
                outputs.append(self.experts(tokens, *weights))
        return torch.cat(outputs)

    def _apply(self, fn: Callable[[Tensor], Tensor], recurse: bool = True) -> "MoE":
        """Keep the bias in fp32 under model.half(), which would round its nudges away."""
        bias = self.router_bias
        super()._apply(fn, recurse)
        if self.router_bias.dtype != bias.dtype:
            self.router_bias = bias.to(self.router_bias.device)
        return self


class Block(nn.Module):
    def __init__(self, config: ModelConfig, dense: bool) -> None:
        super().__init__()
        self.attn_norm = RMSNorm(config.n_embd)
        self.attn = LatentAttention(config)
        self.mlp_norm = RMSNorm(config.n_embd)
        self.mlp = SwiGLU(config.n_embd, config.mlp_dim) if dense else MoE(config)
        self.dropout = nn.Dropout(config.dropout)

    def forward(self, x: Tensor, turns: Tensor, cache: list[Tensor] | None = None) -> Tensor:
        x = x + self.dropout(self.attn(self.attn_norm(x), turns, cache))
        return x + self.dropout(self.mlp(self.mlp_norm(x)))


class Kimi(nn.Module):
    def __init__(self, config: ModelConfig) -> None:
        super().__init__()
        config = config.resolved()
        self.config = config
        self.embed = nn.Embedding(config.vocab_size, config.n_embd)
        self.dropout = nn.Dropout(config.dropout)
        n_dense = config.n_dense_layers if config.n_experts else config.n_layer
        self.blocks = nn.ModuleList(Block(config, i < n_dense) for i in range(config.n_layer))
        self.norm = RMSNorm(config.n_embd)
        self.head = nn.Linear(config.n_embd, config.vocab_size, bias=False)
        nn.init.normal_(self.embed.weight, std=config.embed_std)
        self.attentions = [m for m in self.modules() if isinstance(m, LatentAttention)]
        self.moes = [m for m in self.modules() if isinstance(m, MoE)]

    def forward(
        self, idx: Tensor, targets: Tensor | None = None, cache: list[list[Tensor]] | None = None
    ) -> tuple[Tensor, Tensor | None]:
        """Logits (B, T, vocab_size), and the mean loss over the targets that are not -1.

        A cache starts as one empty list per block, takes a whole prompt, then a token at a time.
        """
        n_cached = cache[0][0].size(1) if cache and cache[0] else 0  # block 0's latents
        if n_cached and idx.size(1) > 1:
            raise ValueError("a cache that holds tokens takes one more at a time")
        positions = torch.arange(n_cached, n_cached + idx.size(1), device=idx.device)
        turns = rope_turns(positions, self.config)

        x = self.dropout(self.embed(idx))  # (B, T, C)
        for i, block in enumerate(self.blocks):
            x = block(x, turns, cache[i] if cache else None)
        logits = self.head(self.norm(x))
        if targets is None:
            return logits, None
        loss = F.cross_entropy(logits.flatten(0, 1).float(), targets.flatten(), ignore_index=-1)
        return logits, loss

    def after_step(self, qk_clip: float, balance_rate: float) -> dict[str, Tensor]:
        """The two updates that need no gradient. Returns, and resets, the statistics they used."""
        stats = {}
        if self.attentions:
            max_logits = [attn.max_logit for attn in self.attentions]
            stats["max_logit"] = torch.stack(max_logits).max()
            if qk_clip:
                for attn in self.attentions:
                    attn.qk_clip(tau=qk_clip)
            torch._foreach_zero_(max_logits)

        if self.moes:
            loads = [moe.load for moe in self.moes]
            counts = torch.stack(loads)  # (expert layers, E)
            stats["expert_load"] = counts / counts.sum(1, keepdim=True)
            for moe in self.moes:
                moe.balance(balance_rate)
            torch._foreach_zero_(loads)
        return stats

    def generate(
        self,
        prompt: list[int],
        max_new_tokens: int,
        temperature: float = 1.0,
        top_k: int = 0,
        top_p: float = 1.0,
        use_cache: bool = True,
        steer: Callable[[Tensor, list[int]], Tensor] | None = None,
    ) -> Iterator[int]:
        """Yield the tokens that follow a prompt. Call eval() first.

        `steer` gets each token's logits and the tokens drawn so far, and returns other logits.
        """
        pick = partial(pick_token, temperature=temperature, top_k=top_k, top_p=top_p)
        block_size = self.config.block_size
        return generate_tokens(self, prompt, max_new_tokens, pick, block_size, use_cache, steer)


Model = Kimi  # with ModelConfig, all that --model asks of a file: a copy of this one works

# That is the whole model. The rest draws tokens, makes it faster, or checks sizes.


@torch.inference_mode()
def generate_tokens(
    model: nn.Module,
    prompt: list[int],
    max_new_tokens: int,
    pick: Callable[[Tensor], int],
    block_size: int,
    use_cache: bool,
    steer: Callable[[Tensor, list[int]], Tensor] | None = None,
) -> Iterator[int]:
    """For any model. To use a cache, it must take one as Kimi does."""
    if not isinstance(prompt, list) or not prompt:
        raise ValueError("the prompt must be a list of at least one token id")
    device = next(model.parameters()).device
    context = prompt[-block_size:]
    drawn: list[int] = []
    cache: list[list[Tensor]] = []
    for _ in range(max_new_tokens):
        # Cached latents remember the tokens before them, so a window cannot slide over
        # them. When the context is full, start again from its newer half.
        if len(context) > block_size:
            context = context[-(block_size // 2 + 1) :]
            cache = []
        if cache and all(cache):
            idx = torch.tensor([context[-1:]], device=device)
        else:
            idx = torch.tensor([context], device=device)
            cache = [[] for _ in model.blocks] if use_cache else []  # type: ignore[union-attr]
        logits, _ = model(idx, cache=cache) if cache else model(idx)
        logits = logits[0, -1].float()
        token = pick(steer(logits, drawn) if steer else logits)
        context.append(token)
        drawn.append(token)
        yield token


def pick_token(logits: Tensor, temperature: float, top_k: int, top_p: float) -> int:
    if temperature < 1e-6:
        return int(logits.argmax())
    logits, ids = logits.topk(min(top_k or len(logits), len(logits)))
    probs = (logits / temperature).softmax(0)
    if top_p < 1:
        probs[probs.cumsum(0) - probs > top_p] = 0
    return int(ids[torch.multinomial(probs, 1)])


@torch.no_grad()
def largest_logits(q: Tensor, k: Tensor, rows: int = 64) -> Tensor:
    """Each head's largest attention logit, (H,), which the fused attention kernel never shows.

    A band of queries at a time, against the keys it can see, so the T x T scores never exist.
    """
    _, _, T, D = q.shape
    q = q.contiguous()
    k = k.contiguous()
    future = q.new_full((rows, rows), -torch.inf).triu(1)
    maxima = []
    for start in range(0, T, rows):
        n = min(rows, T - start)
        scores = q[:, :, start : start + n] @ k[:, :, : start + n].mT  # (B, H, n, start + n)
        scores[..., start:] += future[:n, :n]
        maxima.append(scores.amax((2, 3)))
    return torch.cat(maxima).amax(0).float() * D**-0.5


def run_padded(experts: SwiGLU, x: Tensor, counts: Tensor, room: int) -> Tensor:
    """All experts in one batched product of fixed shape, which drops no token.

    Each expert's rows of x are padded with zeros to whole tiles of `room` rows, and each tile is
    multiplied by its expert's weights.
    """
    n_rows, n_experts = len(x), len(counts)
    n_tiles = min(n_rows, n_rows // room + n_experts)  # enough for any counts
    tile_counts = (counts + room - 1) // room
    tiles = torch.arange(n_tiles, device=x.device)
    tile_expert = torch.searchsorted(tile_counts.cumsum(0), tiles, right=True)
    tile_expert = tile_expert.clamp(max=n_experts - 1)  # the spare tiles hold only zeros

    padding = tile_counts * room - counts
    padding_before = padding.cumsum(0) - padding
    rows = torch.arange(n_rows, device=x.device)
    row_expert = torch.searchsorted(counts.cumsum(0), rows, right=True)
    slots = rows + padding_before[row_expert]

    padded = x.new_zeros(n_tiles * room, x.size(1)).index_copy_(0, slots, x)
    weights = [weight.index_select(0, tile_expert) for weight in experts.weights()]
    y = experts(padded.view(n_tiles, room, -1), *weights)
    return y.flatten(0, 1).index_select(0, slots)


def no_autocast(x: Tensor) -> torch.autocast:
    device_type = "cpu" if x.is_meta else x.device.type  # autocast does not know the meta device
    return torch.autocast(device_type, enabled=False)


def check_sizes(config: ModelConfig) -> None:
    if config.n_head < 1 or config.n_embd < 2:
        raise ValueError("n_head must be 1 or more, and n_embd 2 or more")
    head_dim = config.head_dim or config.n_embd // config.n_head
    if not config.head_dim and config.n_embd % (2 * config.n_head):
        fit = max(4, head_dim // 2 * 2) * config.n_head
        raise ValueError(
            f"n_embd={config.n_embd} does not split into n_head={config.n_head} heads of even "
            f"width; n_embd={fit} would, or set head_dim"
        )
    if head_dim % 2 or config.rope_dim % 2 or head_dim <= max(2, config.rope_dim):
        raise ValueError(
            f"head_dim={head_dim} and rope_dim={config.rope_dim} must be even, and head_dim "
            "above both 2 and rope_dim; head_dim=32 and rope_dim=16 would do"
        )
    if config.n_experts and not 1 <= config.experts_per_token <= config.n_experts:
        raise ValueError(
            f"experts_per_token={config.experts_per_token} must be from 1 to "
            f"n_experts={config.n_experts}"
        )
