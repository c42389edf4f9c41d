"""K3 in float64, from the report's formulas: a token, a head and an expert at a time."""

import torch
import torch.nn.functional as F

from config.models.k3 import Model, ModelConfig

SIZES = dict(vocab_size=29, n_layer=5, n_head=3, n_embd=20, head_dim=8, rope_dim=4, kv_rank=6)
SIZES |= dict(n_experts=5, experts_per_token=2, expert_dim=7, mlp_dim=12)
OFF = dict(delta_ratio=0, attn_gate=False, nope=False, attn_res_layers=0, situ=False)
OFF |= dict(expert_latent_fraction=0.0, quantile_balancing=False, per_head_muon=False)


def scramble(model):
    """Large weights: a fresh model's zeros would hide mistakes, and small ones SiTU's caps."""
    torch.manual_seed(0)
    for name, tensor in model.state_dict().items():
        if name.endswith("decay_bias"):
            tensor.normal_(-3, 2)
        elif name.endswith("query"):
            tensor.normal_(0, 1.5)
        elif tensor.ndim == 1:
            tensor.normal_(float(name.endswith("norm.weight")), 0.3)
        else:
            size = 4 if name.endswith((".gate", ".up")) else 1.5
            tensor.normal_(0, size * tensor.size(-1) ** -0.5)
    return model


def scrambled(**changes):
    return scramble(Model(ModelConfig(**SIZES | changes))).eval()


def tokens(batch=2, length=21):
    generator = torch.Generator().manual_seed(1)
    return torch.randint(SIZES["vocab_size"], (batch, length), generator=generator)


def norm(x, gain=1):
    return x / (x.square().mean(-1, keepdim=True) + 1e-6).sqrt() * gain


def under(weights, prefix):
    return {name.removeprefix(prefix): w for name, w in weights.items() if name.startswith(prefix)}


def project(x, weight):
    return x @ weight.reshape(-1, x.size(-1)).T


def delta_attention(x, w, c):
    T, H, D = len(x), c.n_head, c.head_dim
    padded = F.pad(project(x, w["qkv.weight"]), (0, 0, 3, 0))
    mixed = torch.stack([(padded[t : t + 4].T * w["conv"]).sum(1) for t in range(T)])
    q, k, v = F.silu(mixed).view(T, 3, H, D).unbind(1)
    q, k = (a / (a.square().sum(-1, keepdim=True) + 1e-6).sqrt() for a in (q, k))
    z = x @ w["decay_down.weight"].T @ w["decay_up.weight"].T + w["decay_bias"]
    alpha = (-5 * (w["decay_log_scale"].exp()[:, None] * z.view(T, H, D)).sigmoid()).exp()
    beta = (x @ w["beta.weight"].T).sigmoid()
    out = torch.empty_like(v)
    for h in range(H):
        S = torch.zeros(D, D).double()
        for t in range(T):
            erase = torch.eye(D).double() - beta[t, h] * k[t, h].outer(k[t, h])
            S = erase @ alpha[t, h].diag() @ S + beta[t, h] * k[t, h].outer(v[t, h])
            out[t, h] = S.T @ q[t, h] / D**0.5
    gated = (x @ w["gate.weight"].T).sigmoid() * norm(out, w["norm.weight"]).flatten(1)
    return gated @ w["out.weight"].T


def rotate(x, c):
    if c.nope:
        return x
    frequency = c.rope_theta ** (-torch.arange(0, c.rope_dim, 2).double() / c.rope_dim)
    turn = torch.exp(1j * torch.arange(len(x)).double().outer(frequency))
    return torch.view_as_real((x[:, 0::2] + 1j * x[:, 1::2]) * turn).flatten(1)


def latent_attention(x, w, c):
    T, H, D, content = len(x), c.n_head, c.head_dim, c.head_dim - c.rope_dim
    q = norm(x @ w["q_down.weight"].T, w["q_norm.weight"]) if c.q_rank else x
    q = project(q, w["q_up.weight"]).view(T, H, D)
    latent, shared_key = (x @ w["kv_down.weight"].T).split([c.kv_rank, c.rope_dim], 1)
    kv = project(norm(latent, w["kv_norm.weight"]), w["kv_up.weight"]).view(T, H, -1)
    heads = []
    for h in range(H):
        scores = q[:, h, :content] @ kv[:, h, :content].T
        scores += rotate(q[:, h, content:], c) @ rotate(shared_key, c).T
        scores += torch.full((T, T), -torch.inf).triu(1)
        heads.append((scores / D**0.5).softmax(1) @ kv[:, h, content:])
    y = torch.cat(heads, 1)
    if c.attn_gate:
        return ((x @ w["gate.weight"].T).sigmoid() * y) @ w["gated_out.weight"].T
    return y @ w["out.weight"].T


def feed_forward(x, w, c):
    a, b = x @ w["gate"].T, x @ w["up"].T
    if c.situ:
        return (4 * (a / 4).tanh() * a.sigmoid() * 25 * (b / 25).tanh()) @ w["down"].T
    return (a * a.sigmoid() * b) @ w["down"].T


def experts(x, w, c):
    K, is_latent = c.experts_per_token, c.expert_latent_fraction > 0
    rows = []
    for token in x:
        scores = (w["router.weight"] @ token).sigmoid()
        chosen = (scores + w["router_bias"]).topk(K).indices
        z = w["latent_down.weight"] @ token if is_latent else token
        y = 0
        for j in chosen:
            expert = {name: stack[j] for name, stack in under(w, "experts.").items()}
            y = y + K**0.5 * scores[j] / scores[chosen].sum() * feed_forward(z, expert, c)
        rows.append(w["latent_up.weight"] @ norm(y, w["latent_norm.weight"]) if is_latent else y)
    return feed_forward(x, under(w, "shared."), c) + torch.stack(rows)


def residual(embedding, outputs, query, c):
    """What comes after these sublayers' outputs."""
    if not c.attn_res_layers or not outputs:
        return embedding + sum(outputs)
    size = 2 * c.attn_res_layers
    sums = [sum(outputs[i : i + size]) for i in range(0, len(outputs), size)]
    sources = torch.stack([embedding, *sums])
    return ((norm(sources) @ query / c.n_embd**0.5).softmax(0)[..., None] * sources).sum(0)


def logits(model, ids):
    c = model.config
    weights = {name: w.double() for name, w in model.state_dict().items()}
    embedding, outputs = weights["embed.weight"][ids], []
    for layer in range(c.n_layer):
        w = under(weights, f"blocks.{layer}.")
        x = norm(residual(embedding, outputs, w.get("attn_mix.query"), c), w["attn_norm.weight"])
        attention = delta_attention if "attn.conv" in w else latent_attention
        outputs.append(attention(x, under(w, "attn."), c))
        x = norm(residual(embedding, outputs, w.get("mlp_mix.query"), c), w["mlp_norm.weight"])
        mlp = experts if "mlp.router_bias" in w else feed_forward
        outputs.append(mlp(x, under(w, "mlp."), c))
    x = norm(residual(embedding, outputs, weights.get("mix.query"), c), weights["norm.weight"])
    return x @ weights["head.weight"].T
