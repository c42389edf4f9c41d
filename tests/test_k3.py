"""K3 against float64 references, against K2, against itself, and in whole runs."""

from copy import deepcopy
from functools import partial

import k3_reference as reference
import pytest
import torch
from conftest import ROOT, Operations, assert_resumes_exactly, assert_same_weights, configured
from k3_reference import OFF, SIZES, scramble, scrambled, tokens
from torch.testing import assert_close

import model as k2
import nanokimi
from config.models import k3
from nanokimi.errors import UserError
from nanokimi.run.resume import inherited_settings
from optimizer import create_optimizer, newton_schulz, split_parameters
from train import train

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


def test_three_delta_layers_come_before_a_latent_one_and_the_last_is_latent():
    is_delta = [isinstance(block.attn, k3.DeltaAttention) for block in scrambled(n_layer=6).blocks]
    assert is_delta == [True, True, True, False, True, False]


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
@pytest.mark.parametrize("length, loss_scale", [(1, 1), (17, 1e-6), (64, 65536)])
def test_chunks_give_the_outputs_and_gradients_of_the_recurrence(length, loss_scale, decay):
    def results(rule, dtype):
        inputs = [x.to(dtype).requires_grad_() for x in delta_inputs(length, decay)]
        outputs = rule(*inputs)
        upstream = [loss_scale * torch.randn(y.shape).to(dtype) for y in outputs]
        return *outputs, *torch.autograd.grad(outputs, inputs, upstream)

    chunked = results(k3.delta_chunked, torch.float32)
    for ours, expected in zip(chunked, results(k3.delta_recurrent, torch.float64), strict=True):
        assert relative_error(ours, expected) < 1e-4


@pytest.mark.parametrize("dtype, decay_bias", [(torch.bfloat16, -3), (torch.float16, 30)])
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


def test_a_model_cast_to_half_precision_runs_and_keeps_its_state_in_fp32():
    model = scrambled(n_layer=2, experts_per_token=5, quantile_balancing=False)  # no close calls
    expected = model(tokens())[0]
    cache = [[], []]
    logits = model.bfloat16()(tokens(), cache=cache)[0]
    assert logits.dtype == torch.bfloat16 and cache[0][1].dtype == torch.float32
    assert (logits - expected).norm() < 0.1 * expected.norm()


@pytest.mark.parametrize("prompt, nope", [(1, True), (2, False), (18, True)])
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


@torch.no_grad()
def test_sampling_makes_no_outer_product_by_bmm():
    """On CUDA, torch gives those to Triton, which needs a C compiler."""
    with Operations() as operations:
        list(scrambled(n_layer=2).generate([1, 2], 2))
    products = [x for x in operations.seen if x.func.overloadpacket is torch.ops.aten.bmm]
    assert min(product.args[0].size(2) for product in products) > 1


@torch.no_grad()
def test_the_bias_becomes_the_quantile_of_all_micro_batches_together():
    moe = scrambled().moes[0].train()
    x = torch.randn(4, 1000, 20) + torch.randn(4, 1, 20)  # each favours other experts
    scores = (x.flatten(0, 1).double() @ moe.router.weight.double().T).sigmoid()
    cutoff = (scores + moe.router_bias).sort(descending=True).values[:, moe.top_k, None]
    expected = -(scores - cutoff).quantile(1 - moe.top_k / scores.size(1), dim=0).float()
    for micro_batch in x.split([1, 3]):
        moe(micro_batch)
    bin_width = moe.bins()[1]
    moe.balance(0.005)
    assert_close(moe.router_bias, expected - expected.mean(), rtol=0, atol=bin_width)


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


def test_from_its_initial_zeros_every_parameter_gets_a_gradient():
    torch.manual_seed(0)
    model = k3.Model(k3.ModelConfig(**SIZES))
    optimizer = create_optimizer(model, learning_rate=0.01)
    for _ in range(2):
        optimizer.zero_grad()
        model(tokens(8), tokens(8).roll(1))[1].backward()
        optimizer.step()
    assert [name for name, p in model.named_parameters() if not 0 < p.grad.norm() < 10] == []


@pytest.fixture
def tiny_k3(tiny):
    return partial(tiny, inherit=inherited_settings, model="k3", block_size=20, max_iters=4)


def test_a_run_resumes_samples_and_fine_tunes_with_the_same_parts(tiny_k3, capsys):
    assert_resumes_exactly(first := tiny_k3(dropout=0.1, attn_res_layers=1))
    assert nanokimi.load(first.out_dir).generate("12 times", 8).startswith("12 times")
    assert "disagree" not in capsys.readouterr().err
    longer = tiny_k3("second", init_from=first.out_dir, block_size=40, quantile_balancing=False)
    assert train(longer)["val_loss"] < train(tiny_k3("scratch"))["val_loss"]
    for name in OFF.keys() - {"quantile_balancing"}:
        with pytest.raises(UserError, match=f"cannot .* with {name}="):
            train(tiny_k3("third", init_from=first.out_dir, **{name: OFF[name]}))


def test_half_precision_and_sharding_follow_one_process_in_fp32(tiny_k3, ranks):
    hard = partial(tiny_k3, attn_res_layers=1, batch_size=3, qk_clip=0.1, max_iters=3)
    expected = train(alone := hard("alone"))
    assert expected["max_logit"] > alone.qk_clip
    for name, value in dict(dtype="float16", master_weights=True).items():
        loss = train(hard(name, **{name: value}))["val_loss"]
        assert loss == pytest.approx(expected["val_loss"], abs=0.05)
    ranks[2](train, sharded := hard("sharded", zero_stage=3, activation_checkpointing=True))
    assert_same_weights(sharded, alone, atol=2e-4)


@pytest.mark.parametrize(
    "changes, message",
    [
        (dict(delta_ratio=-1), "delta_ratio must be from 0"),
        (dict(expert_latent_fraction=1.5), "expert_latent_fraction must be from 0"),
        (dict(experts_per_token=1), "router would never learn"),
        (dict(experts_per_token=4), "quantile_balancing=false"),
        (dict(n_embd=17), "does not split"),
        (dict(head_dim=2**20), "these sizes need"),
    ],
)
def test_sizes_that_do_not_fit_are_refused(tiny_k3, changes, message):
    with pytest.raises(UserError, match=message):
        train(tiny_k3(**changes))


def test_settings_that_its_parts_replace_get_a_note(tiny_k3, capsys):
    train(tiny_k3(rope_theta=30, balance_rate=0.5, max_iters=0, quiet=False))
    (line,) = capsys.readouterr().err.splitlines()
    assert "rope_theta" in line and "balance_rate" in line


def test_the_ablation_has_a_variant_for_each_part_alone_for_none_and_for_all():
    variants = []
    for file in ROOT.glob("config/k3_parts/[!_]*.py"):
        cfg = configured("config/k3_ablation.py", file)
        variants.append([name for name in OFF if getattr(cfg, name)])
    assert sorted(variants) == sorted([[], list(OFF), *([name] for name in OFF)])
