"""Muon against the SVD, float64 and torch's own optimizers."""

import copy
import io
import shutil
import subprocess
import sys

import pytest
import torch
from conftest import ROOT
from spectra import decaying, exact, relative_error
from torch import nn
from torch.utils._python_dispatch import TorchDispatchMode

from model import Kimi, ModelConfig
from optimizer import Muon, create_optimizer, newton_schulz, split_parameters

SHAPES = [(32, 32), (24, 96), (96, 24), (3, 17, 23), (2, 2, 8, 40), (1, 9)]


@pytest.fixture(autouse=True)
def seed():
    torch.manual_seed(0)


def after_steps(make, start, grads):
    p = nn.Parameter(start.clone())
    optimizer = make([p])
    for grad in grads:
        p.grad = grad.clone()
        optimizer.step()
    return p.detach()


@pytest.mark.parametrize("steps", [1, 2, 5, 9])
@pytest.mark.parametrize("shape", SHAPES)
def test_both_iterations_are_the_polynomial_of_the_singular_values(shape, steps):
    G = decaying(*shape)
    assert relative_error(newton_schulz(G, steps), exact(G, steps)) < 1e-3
    assert relative_error(newton_schulz(G.double(), steps), exact(G, steps)) < 1e-9


@pytest.mark.parametrize("shape", SHAPES)
def test_the_update_is_the_polar_factor(shape):
    G = decaying(*shape, smallest=0.02)
    U, _, Vh = torch.linalg.svd(G, full_matrices=False)
    assert relative_error(newton_schulz(G), U @ Vh) < 0.33  # the usual triple does not converge
    assert relative_error(newton_schulz(G, 9, coefficients="polar_express"), U @ Vh) < 1e-3


def test_polar_express_lifts_small_singular_values_further():
    G = decaying(32, 96, smallest=3e-3)
    polar = torch.linalg.svdvals(newton_schulz(G, coefficients="polar_express"))
    assert 0.85 < polar.min() < polar.max() < 1.15
    assert torch.linalg.svdvals(newton_schulz(G)).min() < 0.75


@pytest.mark.parametrize("nesterov", [True, False])
@pytest.mark.parametrize(
    "scaling, theirs", [("adamw", "match_rms_adamw"), ("original", "original")]
)
@pytest.mark.parametrize("shape", [(16, 40), (40, 16)])
def test_it_agrees_with_torchs_muon(shape, scaling, theirs, nesterov):
    start, grads = torch.randn(shape), torch.randn(4, *shape)
    same = dict(lr=0.1, momentum=0.8, weight_decay=0.3, nesterov=nesterov)
    ours = after_steps(lambda p: Muon(p, scaling=scaling, **same), start, grads)
    reference = after_steps(
        lambda p: torch.optim.Muon(p, adjust_lr_fn=theirs, **same), start, grads
    )
    decayed = start * 0.97**4
    assert relative_error(ours - decayed, reference - decayed) < 0.05  # torch's is bf16


def test_the_adamw_half_is_torchs_adamw():
    ours, theirs = ([nn.Parameter(torch.ones(5)), nn.Parameter(torch.ones(3, 4))] for _ in "12")
    same = dict(lr=0.1, betas=(0.8, 0.9), eps=0.01, weight_decay=0.2)
    pair = Muon([dict(params=ours, use_muon=False, **same)]), torch.optim.AdamW(theirs, **same)
    for step in range(6):
        for a, b in zip(ours, theirs):
            a.grad = b.grad = None if (step, a.ndim) == (2, 1) else torch.randn_like(a)
        pair[0].step(), pair[1].step()
    torch.testing.assert_close(ours, theirs)


@pytest.mark.parametrize("copies", [1, 300])  # many fill several batches
def test_stacks_and_filters_are_updated_like_their_matrices(copies):
    shapes = [(64, 64), (3, 64, 64), (64, 4, 4, 4), (64, 16, 4)] + [(64, 64)] * copies
    params = [nn.Parameter(torch.zeros(shape)) for shape in shapes]
    params[2].data = params[2].data.to(memory_format=torch.channels_last)
    for p in params:
        p.grad = torch.randn_like(p)
    groups = [dict(params=params[:3] + params[4:]), dict(params=params[3], flatten=True)]
    Muon(groups, lr=1).step()
    for p in params:
        assert (
            relative_error(p.reshape(-1, 64, 64), -1.6 * exact(p.grad.reshape(-1, 64, 64))) < 1e-3
        )


def test_operations_grow_with_the_shapes_not_the_parameters_and_scratch_is_bounded():
    def watch(count):
        params, sizes = [nn.Parameter(torch.ones(32, 64)) for _ in range(count)], []
        for p in params:
            p.grad = torch.randn_like(p)
        optimizer = Muon([dict(params=params[::2]), dict(params=params[1::2], use_muon=False)])
        optimizer.step()

        class Watch(TorchDispatchMode):
            def __torch_dispatch__(self, func, types, args=(), kwargs=None):
                result = func(*args, **kwargs or {})
                assert "_local_scalar" not in func.name(), "reading a value would stall a GPU"
                if not func.is_view:
                    sizes.append(result.numel() if torch.is_tensor(result) else 0)
                return result

        with Watch():
            optimizer.step()
        return len(sizes), max(sizes)

    assert watch(4)[0] == watch(100)[0]
    assert watch(1100)[1] == watch(2200)[1]


@pytest.mark.parametrize("shape", [(16, 16), (16, 48)])
def test_awkward_gradients_give_finite_right_updates(shape):
    def update(grad):
        return after_steps(lambda p: Muon(p, lr=1), torch.zeros_like(grad), [grad])

    G, rank_one = torch.randn(shape), torch.randn(shape[0], 1) @ torch.randn(1, shape[1])
    scale = -0.2 * shape[1] ** 0.5
    assert not update(torch.zeros(shape)).any()
    for size in (1e-25, 1e-12, 1e20, 1e37):
        assert relative_error(update(G * size), scale * exact(G)) < 1e-3
    assert relative_error(update(rank_one), scale * exact(rank_one)) < 1e-3
    for dtype in (torch.bfloat16, torch.float16):
        assert update(G.to(dtype)).dtype == dtype
        assert relative_error(update(G.to(dtype)), scale * exact(G)) < 0.05
    with torch.autocast("cpu", torch.bfloat16):
        assert relative_error(update(G), scale * exact(G)) < 1e-3


@pytest.mark.parametrize("nesterov", [True, False])
def test_gradients_and_momentum_are_never_overwritten(nesterov):
    p, skipped = nn.Parameter(torch.ones(8, 8)), nn.Parameter(torch.ones(8, 8))
    grad = torch.randn(8, 8)
    p.grad = grad.clone()
    optimizer = Muon([p, skipped], momentum=0.75, nesterov=nesterov)
    optimizer.step(), newton_schulz(p.grad)
    assert torch.equal(p.grad, grad) and skipped.eq(1).all()
    torch.testing.assert_close(optimizer.state[p]["momentum"], grad / 4)


@pytest.mark.parametrize(
    "bad",
    [dict(lr=-1), dict(momentum=1), dict(weight_decay=float("nan")), dict(ns_steps=0), dict(eps=0),
     dict(backend="cuda"), dict(ns_coefficients="x"), dict(scaling="x")],
)  # fmt: skip
def test_bad_arguments_are_named_in_defaults_and_in_groups(bad):
    p = nn.Parameter(torch.ones(2, 2))
    with pytest.raises(ValueError, match=next(iter(bad))):
        Muon([p], **bad)
    with pytest.raises(ValueError, match=next(iter(bad))):
        Muon([dict(params=[p], **bad)])


def test_vectors_are_refused():
    with pytest.raises(ValueError, match="use_muon=False"):
        Muon(nn.Linear(2, 2).parameters())
    with pytest.raises(ValueError, match="rows, cols"):
        newton_schulz(torch.ones(3))


def test_closures_schedulers_and_a_state_dict_that_round_trips():
    model, x = nn.Sequential(nn.Linear(8, 8), nn.Tanh(), nn.Linear(8, 2)), torch.randn(16, 8)

    def fit(model, optimizer, steps):
        def closure():
            optimizer.zero_grad()
            loss = model(x).square().mean()
            loss.backward()
            return loss

        return [optimizer.step(closure).item() for _ in range(steps)]

    optimizer = create_optimizer(model, learning_rate=0.02, adamw_learning_rate=0.01)
    scheduler = torch.optim.lr_scheduler.StepLR(optimizer, 1, gamma=0.5)
    first = fit(model, optimizer, 3)
    scheduler.step()
    assert [group["lr"] for group in optimizer.param_groups] == [0.01, 0.005, 0.005]
    twin, file = copy.deepcopy(model), io.BytesIO()
    torch.save(optimizer.state_dict(), file)
    restored = create_optimizer(twin)
    restored.load_state_dict(torch.load(io.BytesIO(file.getvalue())))
    later = fit(model, optimizer, 3)
    assert later == fit(twin, restored, 3) and later[-1] < first[0]


def routes(model, **options):
    """name -> "muon", "adamw", or "plain" for AdamW without decay"""
    groups = split_parameters(model, **options)
    found = [
        (name, "muon" if g["use_muon"] else "plain" if "weight_decay" in g else "adamw")
        for g in groups
        for name in g["param_names"]
    ]
    assert len(found) == len(dict(found)) == sum(len(g["params"]) for g in groups)
    return dict(found)


def test_kimis_parameters_go_where_moonlight_sends_them():
    model = Kimi(ModelConfig(vocab_size=11, n_layer=2, q_rank=8))
    expected = {n: "muon" if p.ndim > 1 else "plain" for n, p in model.named_parameters()}
    assert routes(model) == expected | {"embed.weight": "adamw", "head.weight": "adamw"}
    assert not any(g["use_muon"] for g in create_optimizer(model, "adamw").param_groups)


def test_anyones_model_is_split_by_structure():
    model = nn.ModuleDict(
        dict(
            a=nn.Embedding(9, 4), multihead=nn.Linear(4, 4), Conv=nn.Conv1d(4, 4, 3, bias=False),
            frozen=nn.Linear(4, 4, bias=False).requires_grad_(False), z=nn.Linear(4, 9, bias=False),
        )
    )  # fmt: skip
    expected = {"a.weight": "adamw", "multihead.weight": "muon", "multihead.bias": "plain"}
    expected |= {"Conv.weight": "muon"}
    assert routes(model) == expected | {"z.weight": "adamw"}
    assert [g["param_names"] for g in split_parameters(model) if g["flatten"]] == [["Conv.weight"]]
    model.z.weight = model.a.weight
    assert routes(model) == expected
    chosen = routes(model, adamw_keywords=["cONV", "MULTI"], no_decay_keywords="Conv")
    assert chosen == expected | {"Conv.weight": "plain", "multihead.weight": "adamw"}
    only = routes(model, include=model.multihead.parameters(), exclude=[model.multihead.bias])
    assert only == {"multihead.weight": "muon"}


def test_heads_norms_and_bare_embeddings_stay_out_of_muon():
    def muons(model):
        return {name for name, route in routes(model).items() if route == "muon"}

    model = nn.Module()
    model.position_embeddings = nn.Parameter(torch.ones(1, 5, 4))
    model.token, model.norm = nn.Parameter(torch.ones(1, 4)), nn.LayerNorm((5, 4))
    model.lm_head, model.mix = nn.Sequential(nn.Linear(4, 7)), nn.Linear(4, 4)
    assert muons(model) == {"mix.weight"}
    encoder = nn.TransformerEncoder(nn.TransformerEncoderLayer(4, 2, 8, batch_first=True), 1)
    assert muons(encoder) == {name for name, p in encoder.named_parameters() if p.ndim == 2}


def test_misuse_is_explained():
    model = nn.Linear(2, 2).half()
    with pytest.raises(ValueError, match="not parameters"):
        create_optimizer(model.parameters())
    with pytest.raises(ValueError, match="learning_rate, not lr"):
        create_optimizer(model, lr=1)
    model.weight.grad = torch.ones_like(model.weight)
    with pytest.raises(ValueError, match="fp16"):
        create_optimizer(model).step()


def test_ready_made_groups_are_used_and_left_unchanged():
    groups = [dict(params=[nn.Parameter(torch.ones(2, 2))], lr=0.5)]
    (group,) = create_optimizer(groups, "adamw", betas=(0.5, 0.6)).param_groups
    assert (group["lr"], group["use_muon"], group["betas"]) == (0.5, False, (0.5, 0.6))
    assert set(groups[0]) == {"params", "lr"}


def test_the_two_files_work_when_copied_alone(tmp_path):
    for name in ("model.py", "optimizer.py"):
        shutil.copy(ROOT / name, tmp_path)
    program = """if True:
        import sys; sys.modules["nanokimi"] = sys.modules["triton"] = None
        import torch, model, optimizer
        net, idx = model.Kimi(model.ModelConfig(vocab_size=9)), torch.arange(9)[None]
        muon, first = optimizer.create_optimizer(net), net(idx, idx)[1]
        first.backward(), muon.step()
        assert net(idx, idx)[1] < first
    """
    assert subprocess.run([sys.executable, "-c", program], cwd=tmp_path).returncode == 0


def test_arguments_that_would_silently_do_something_else_are_refused():
    model = nn.Linear(2, 2, bias=False)
    with pytest.raises(TypeError):  # torch.optim.Muon has the decay before the momentum
        Muon(model.parameters(), 0.02, 0.1, 0.9)
    with pytest.raises(ValueError, match="adamw_eps"):
        create_optimizer(model, "adamw", eps=1e-5)
    for name in ("include", "exclude"):
        with pytest.raises(ValueError, match="not their names"):
            split_parameters(model, **{name: ["weight"]})
