"""One process in less memory: master weights, small moments, recomputed activations."""

import copy

import pytest
import torch
from conftest import build_model, build_optimizer, world_of
from torch import nn

from nanokimi import MasterWeights
from nanokimi.errors import UserError
from nanokimi.scale.moments import FP8, from_fp8, round_stochastically, to_fp8
from nanokimi.settings.checks import with_widths
from train import train

SMALL_MOMENTS = dict(first_moment_dtype="float8", second_moment_dtype="bfloat16")


def rng(seed=0):
    return torch.Generator().manual_seed(seed)


def prepared(cfg):
    world = world_of(cfg := with_widths(cfg))
    model = world.place(build_model(cfg, 32))
    return world, model, world.place_optimizer(build_optimizer(model, cfg))


@pytest.mark.parametrize("dtype, bits", [(FP8, torch.uint8), (torch.bfloat16, torch.int16)])
def test_rounding_picks_a_neighbour_and_is_right_on_average(dtype, bits):
    every = torch.arange(2 ** (8 * bits.itemsize)).to(bits).view(dtype).float()
    every = every[every.isfinite()].unique()
    for x in [0.0, 3e-4, -0.0107, 1.0, 1.001, -1.999, 37.3, 447.0, -448.0]:
        rounded = round_stochastically(torch.full((40_000,), x), dtype, rng()).float()
        below, above = every[every <= x].max().item(), every[every >= x].min().item()
        assert set(rounded.tolist()) == {below, above}
        assert abs(rounded.double().mean() - x) <= 0.01 * (above - below)


@pytest.mark.parametrize("shape", [(0, 4), (3, 43), (4, 32, 96)])
def test_fp8_blocks_keep_every_magnitude_and_lose_nothing_twice(shape):
    x = torch.randn(shape, generator=rng())
    sizes = torch.tensor([1e-20, 0.0, 1e20, 1.0]).repeat(25).repeat_interleave(128)
    x *= sizes[: x.numel()].view(shape)
    back = from_fp8(*to_fp8(x, rng()))
    assert ((back - x).abs() <= x.abs() / 8 + 1e-4 * sizes[: x.numel()].view(shape)).all()
    assert torch.equal(from_fp8(*to_fp8(back, rng(1))), back)


@pytest.mark.parametrize("peak", [1.74, 1.76, -1.99])
def test_a_blocks_largest_value_is_not_cut_off(peak):
    values, scales = to_fp8(torch.full((12_800,), peak), rng())
    assert from_fp8(values, scales).mean() == pytest.approx(peak, rel=0.002)
    assert values.float().abs().min() >= 224  # nor is the range wasted


def test_a_slow_average_does_not_stall(tiny):
    """With beta = 0.999, rounding to nearest, or with the same noise each step, gets stuck."""
    cfg = tiny(optimizer="adamw", beta1=0.999, beta2=0.999, **SMALL_MOMENTS)
    world, p = world_of(cfg), nn.Parameter(torch.ones(4096))
    optimizer = world.place_optimizer(build_optimizer(nn.ParameterList([p]), cfg))
    p.grad = torch.linspace(1, 1.3, 4096)
    for _ in range(1000):
        optimizer.step()
    state = world.moments.fetch(optimizer.state[p])
    for name, target in [("exp_avg", p.grad), ("exp_avg_sq", p.grad**2)]:
        assert (state[name] / target).mean() == pytest.approx(1 - 0.999**1000, rel=0.02)


def test_every_memory_setting_may_change_on_resuming_and_moments_take_their_bytes(tiny):
    plain, changing = (tiny(name, optimizer="adamw", max_iters=1) for name in ("plain", "changing"))
    train(plain)
    train(changing)
    small = dict(master_weights=True, offload="both", activation_checkpointing=True, zero_stage=3)
    legs = [(small | SMALL_MOMENTS, 3 / 8), (dict(first_moment_dtype="bfloat16"), 6 / 8), ({}, 1)]
    for end, (changes, share) in enumerate(legs, 2):
        expected = train(plain.replace(init_from="resume", max_iters=end))
        result = train(changing.replace(init_from="resume", max_iters=end, **changes))
        assert result["val_loss"] == pytest.approx(expected["val_loss"], abs=0.01)
        assert result["optimizer_bytes"] == pytest.approx(share * expected["optimizer_bytes"], 0.02)


@pytest.mark.parametrize("dtype", ["float32", "bfloat16"])
def test_updates_too_small_for_bf16_add_up_in_the_masters(tiny, dtype):
    world, model, optimizer = prepared(tiny(master_weights=True, learning_rate=2e-4, dtype=dtype))
    gain, tokens = model.norm.weight, torch.randint(32, (4, 16), generator=rng())
    assert {p.dtype for p in model.parameters()} == {torch.bfloat16}
    for step in range(30):
        with torch.autocast("cpu", world.dtype, enabled=dtype != "float32"):
            loss = model(tokens, tokens)[1]
        loss.backward()
        optimizer.step()
        optimizer.zero_grad()
        assert step or ((gain == 1).all() and (world.held(gain) != 1).all())
    assert (gain != 1).any() and torch.equal(gain, world.held(gain).bfloat16())
    assert model.moes[0].router_bias.dtype == torch.float32


def test_master_weights_refuse_fp16(tiny):
    with pytest.raises(UserError, match="master_weights.*dtype=float16"):
        train(tiny(master_weights=True, dtype="float16"))


@pytest.mark.parametrize("masters", [False, True])
def test_recomputing_keeps_less_and_changes_nothing(tiny, masters):
    def backward(on):
        cfg = tiny(dropout=0.2, activation_checkpointing=on, master_weights=masters)
        model, kept = prepared(cfg)[1], []
        tokens = torch.randint(32, (4, 16), generator=rng())
        torch.manual_seed(0)
        with torch.autograd.graph.saved_tensors_hooks(lambda t: kept.append(t) or t, lambda t: t):
            loss = model(tokens, tokens)[1]
        loss.backward()
        assert model.moes[0].load.sum() == tokens.numel() * cfg.experts_per_token
        return sum(t.nbytes for t in kept), [p.grad for p in model.parameters()]

    (whole, expected), (less, gradients) = backward(False), backward(True)
    assert less < whole / 3
    torch.testing.assert_close(gradients, expected, rtol=0, atol=0)


def users_pair(kind):
    torch.manual_seed(0)
    model = nn.Linear(5, 3)
    optimizer = MasterWeights(kind(model.parameters(), lr=1e-3))
    return model.bfloat16(), optimizer


@pytest.mark.parametrize("kind", [torch.optim.AdamW, torch.optim.Adagrad])
def test_the_wrapper_is_the_fp32_optimizer_through_a_schedule_and_a_reload(kind):
    torch.manual_seed(0)
    exact = nn.Linear(5, 3)
    (model, ours), theirs = users_pair(kind), kind(exact.parameters(), lr=1e-3)
    schedules = [torch.optim.lr_scheduler.ExponentialLR(x, 0.9) for x in (ours, theirs)]
    for step in range(6):
        for p, q in zip(model.parameters(), exact.parameters()):
            p.grad = torch.randn_like(p)
            q.grad = p.grad.float()
        ours.step()
        theirs.step()
        ours.zero_grad()
        assert model.weight.grad is None
        if step < 3:
            schedules[0].step()
            schedules[1].step()
        if step == 3:
            saved = copy.deepcopy(ours.state_dict())
            model, ours = copy.deepcopy(users_pair(kind))
            ours.load_state_dict(saved)
    torch.testing.assert_close(ours.state_dict()["masters"], [*exact.parameters()], rtol=0, atol=0)
    assert torch.equal(model.weight, exact.weight.bfloat16())


def test_the_wrapper_keeps_edits_to_the_model():
    model, optimizer = users_pair(torch.optim.SGD)
    before = optimizer.masters[model.weight].clone()
    model.weight.data[0] *= 0.5
    edited = model.weight.clone()
    optimizer.step()
    assert torch.equal(model.weight, edited)
    assert torch.equal(optimizer.masters[model.weight][1:], before[1:])
