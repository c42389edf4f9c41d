"""K3 against float64 references, against K2, and against itself."""

from copy import deepcopy

import k3_reference as reference
import pytest
import torch
from k3_reference import OFF, SIZES, scramble, scrambled, tokens
from torch.testing import assert_close

import model as k2
from config.models import k3
from optimizer import create_optimizer, newton_schulz, split_parameters

ON = {name: getattr(k3.ModelConfig, name) for name in OFF}
SHAPES = {
    "k3": {},
    "query rank, odd sizes": dict(q_rank=5, attn_res_layers=1, expert_latent_fraction=0.33),
    "dense, one long source": dict(n_experts=0, attn_res_layers=12, delta_ratio=1),
    **{f"{name} alone": OFF | {name: ON[name], "n_layer": 3} for name in ON},
}


def relative_error(x, expected):
    return ((x - expected).abs().max() / expected.abs().max()).item()


@pytest.mark.parametrize("shape", SHAPES)
def test_logits_are_the_formulas(shape):
    model, idx = scrambled(**SHAPES[shape]), tokens()
    assert relative_error(model(idx)[0][1], reference.logits(model, idx[1])) < 1e-4


def test_with_every_part_off_it_is_k2_and_takes_its_steps():
    original = scramble(k2.Kimi(k2.ModelConfig(**SIZES, q_rank=5)))
    plain = k3.Model(k3.ModelConfig(**SIZES, q_rank=5, **OFF))
    plain.load_state_dict(original.state_dict())
    assert torch.equal(plain(tokens())[0], original(tokens())[0])
    for model in (original, plain):
        model(tokens(), tokens().roll(1))[1].backward()
        create_optimizer(model, learning_rate=0.01).step()
        assert model.after_step(1.0, 0.01)["max_logit"] > 1
    assert_close(plain.state_dict(), original.state_dict(), rtol=0, atol=0)


@pytest.mark.parametrize(
    ("n_layer", "layout"),
    [(1, "L"), (2, "dL"), (4, "dddL"), (6, "dddLdL"), (93, "dddL" * 23 + "L")],
)
def test_three_delta_layers_come_before_a_latent_one_and_the_last_is_latent(n_layer, layout):
    model = k3.Model(k3.ModelConfig(**SIZES | dict(n_layer=n_layer, n_experts=0)))
    kinds = ["d" if isinstance(block.attn, k3.DeltaAttention) else "L" for block in model.blocks]
    assert "".join(kinds) == layout


def delta_inputs(length, decay):
    torch.manual_seed(0)
    q, k, v = torch.randn(3, 2, length, 3, 8)
    g = {
        "any": -5 * (3 * torch.randn_like(k) - 2).sigmoid(),
        "saturated": torch.full_like(k, -5),
        "none": torch.zeros_like(k),
    }[decay]
    beta = torch.rand(2, length, 3, 1)
    if decay == "none":  # and the hardest system to solve: nearly one key, fully overwritten
        k = k[:, :1] + 0.1 * k
        beta = torch.ones_like(beta)
    return k3.unit_length(q), k3.unit_length(k), v, g, beta, torch.randn(2, 3, 8, 8)


@pytest.mark.parametrize("decay", ["any", "saturated", "none"])
@pytest.mark.parametrize(
    ("length", "loss_scale"), [(1, 1), (15, 1), (16, 1), (17, 1), (50, 1e-6), (64, 65536)]
)
def test_chunks_give_the_outputs_and_gradients_of_the_recurrence(length, loss_scale, decay):
    def results(rule, dtype):
        inputs = [x.to(dtype).requires_grad_() for x in delta_inputs(length, decay)]
        outputs = rule(*inputs)
        upstream = [loss_scale * torch.randn(y.shape).to(dtype) for y in outputs]
        return *outputs, *torch.autograd.grad(outputs, inputs, upstream)

    chunked = results(k3.delta_chunked, torch.float32)
    for ours, expected in zip(chunked, results(k3.delta_recurrent, torch.float64), strict=True):
        assert relative_error(ours, expected) < 1e-4


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16])
@pytest.mark.parametrize("decay_bias", [-3, 30])
def test_chunks_are_the_recurrence_under_autocast(dtype, decay_bias, monkeypatch):
    layer, x = scrambled().blocks[0].attn, torch.randn(2, 35, 20, requires_grad=True)
    layer.decay_bias.data.fill_(decay_bias)

    def results():
        with torch.autocast("cpu", dtype):
            y = layer(x, None)
        return y, *torch.autograd.grad(y.float().square().sum(), [x, layer.conv])

    chunked = results()
    monkeypatch.setattr(k3, "delta_chunked", k3.delta_recurrent)
    for ours, expected in zip(chunked, results()):
        assert relative_error(ours, expected) < 0.01


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16])
def test_a_model_cast_to_half_precision_runs_and_keeps_its_state_in_fp32(dtype):
    model = scrambled(n_layer=2, experts_per_token=5, quantile_balancing=False)  # no close calls
    expected = model(tokens())[0]
    cache = [[], []]
    logits = model.to(dtype)(tokens(), cache=cache)[0]
    assert logits.dtype == dtype and cache[0][1].dtype == torch.float32
    assert (logits - expected).norm() < 0.1 * expected.norm()


@pytest.mark.parametrize("prompt", [1, 2, 18])
@pytest.mark.parametrize("nope", [True, False])
@torch.no_grad()
def test_the_cache_gives_the_same_logits_and_a_delta_layers_does_not_grow(prompt, nope):
    model, idx = scrambled(nope=nope), tokens()
    cache = [[] for _ in model.blocks]
    pieces, sizes = [], set()
    for piece in idx.split([prompt] + [1] * (idx.size(1) - prompt), 1):
        pieces.append(model(piece, cache=cache)[0])
        sizes.add(sum(tensor.untyped_storage().nbytes() for tensor in cache[0]))
    assert relative_error(torch.cat(pieces, 1), model(idx)[0]) < 1e-4
    assert sizes == {4 * 2 * (3 * 8 * 8 + 3 * 72)}  # two sequences' states and last three rows
    with pytest.raises(ValueError, match="one more at a time"):
        model(idx, cache=cache)


def exact_bias(moe, x):
    scores = (x.flatten(0, 1).double() @ moe.router.weight.double().T).sigmoid()
    cutoff = (scores + moe.router_bias).sort(descending=True).values[:, moe.top_k, None]
    bias = -(scores - cutoff).quantile(1 - moe.top_k / scores.size(1), dim=0)
    return (bias - bias.mean()).float()


@torch.no_grad()
def test_the_bias_becomes_the_quantile_of_all_micro_batches_together():
    moe = scrambled().moes[0].train()
    x = torch.randn(4, 1000, 20) + torch.randn(4, 1, 20)  # each favours other experts
    whole, before, expected = deepcopy(moe), moe.router_bias.clone(), exact_bias(moe, x)
    whole(x)
    for micro_batch in x.split([1, 3]):
        moe(micro_batch)
    assert torch.equal(moe.router_bias, before)  # no batch is routed by its own bias
    bin_width = moe.bins()[1]
    moe.balance(0.005)
    whole.balance(1.0)  # there is no rate
    assert_close(moe.router_bias, expected, rtol=0, atol=bin_width)
    assert_close(moe.router_bias, whole.router_bias, rtol=0, atol=1e-5)
    assert not moe.threshold_counts.any()


@torch.no_grad()
def test_a_few_updates_even_out_the_load():
    moe, x = scrambled(n_experts=16).moes[0].train(), torch.randn(1, 2000, 20) + 1
    peaks = []
    for _ in range(12):
        moe(x)
        peaks.append(moe.load.max() / moe.load.float().mean())
        moe.balance(1.0)
        moe.load.zero_()
    assert peaks[0] > 3 and peaks[-1] < 1.1


def test_the_bias_stays_after_evaluation_and_at_a_rate_of_zero():
    model = scrambled(n_layer=2)
    before = model.moes[0].router_bias.clone()
    for training, rate in [(False, 0.005), (True, 0), (False, 0.005)]:
        model.train(training)(tokens())
        model.after_step(0, rate)
        assert torch.equal(model.moes[0].router_bias, before)


def test_muon_takes_each_head_alone_and_adamw_the_filters_and_the_decay():
    model = scrambled(n_layer=2)
    groups = split_parameters(model)
    for_adamw = {name for g in groups if not g["use_muon"] for name in g["param_names"]}
    expected = {"conv", "decay_bias", "decay_log_scale", "norm.weight"}
    assert set(reference.under(dict.fromkeys(for_adamw), "blocks.0.attn.")) == expected

    before = deepcopy(model.state_dict())
    model(tokens(), tokens().roll(1))[1].backward()
    create_optimizer(model, learning_rate=0.1, weight_decay=0, momentum=0).step()
    for name, rows in [("0.attn.qkv", 8), ("1.attn.q_up", 8), ("1.attn.kv_up", 12)]:
        weight = model.get_parameter(f"blocks.{name}.weight")
        change = (before[f"blocks.{name}.weight"] - weight).flatten(0, -2)
        for head, grad in zip(change.split(rows), weight.grad.flatten(0, -2).split(rows)):
            expected = 0.1 * 0.2 * max(grad.shape) ** 0.5 * newton_schulz(grad)
            assert_close(head, expected, rtol=0, atol=1e-5)


def test_qk_clip_brings_each_head_of_stacked_weights_down_to_tau():
    model = scrambled(n_layer=2).train()
    model(tokens())
    attn = model.attentions[0]
    before = attn.max_logit.clone()
    tau = before.median().item()
    model.after_step(tau, 0)
    model(tokens())
    assert before.min() < tau < before.max()
    assert_close(attn.max_logit, before.clamp(max=tau))


def test_from_its_initial_zeros_every_parameter_gets_a_gradient():
    torch.manual_seed(0)
    model = k3.Model(k3.ModelConfig(**SIZES))
    optimizer = create_optimizer(model, learning_rate=0.01)
    for _ in range(2):
        optimizer.zero_grad()
        model(tokens(8), tokens(8).roll(1))[1].backward()
        optimizer.step()
    assert [name for name, p in model.named_parameters() if not 0 < p.grad.norm() < 10] == []
