"""Muon against the SVD, float64 and torch's own optimizers, and which parameters it gets."""

import copy
import shutil
from functools import partial
from types import SimpleNamespace

import pytest
import torch
from conftest import ROOT, Operations, python
from spectra import decaying, exact, relative_error
from torch import nn

from model import Kimi, ModelConfig
from nanokimi import MasterWeights
from optimizer import Muon, _precision, create_optimizer, newton_schulz, split_parameters

BF16_ERROR = 0.05  # torch's Muon iterates in bf16
CUBIC = (1.5, -0.5, 0)


@pytest.fixture(autouse=True)
def seed():
    torch.manual_seed(0)


def zeros(*shapes):
    return [nn.Parameter(torch.zeros(shape)) for shape in shapes]


def moved(optimizer, params, steps=range(3), size=1.0):
    """How far these steps move the parameters. A step's gradients depend on its number alone."""
    before = nn.utils.parameters_to_vector(params).detach()
    for step in steps:
        generator = torch.Generator().manual_seed(step)
        for p in params:
            p.grad = size * torch.randn(p.shape, generator=generator)
        optimizer.step()
    return nn.utils.parameters_to_vector(params).detach() - before


def first_update(grad, **group):
    """At a rate of 1, without its sign and its scale."""
    p = nn.Parameter(torch.zeros_like(grad))
    p.grad = grad
    Muon([dict(params=[p], **group)], lr=1).step()
    return p.detach() / (-0.2 * max(p.shape) ** 0.5)


@pytest.mark.parametrize("shape", [(32, 32), (96, 24), (2, 2, 8, 40), (1, 9)])
def test_the_iteration_is_a_polynomial_of_the_singular_values_that_nears_the_polar_factor(shape):
    G = decaying(*shape)
    assert relative_error(newton_schulz(G), exact(G)) < 1e-3
    assert relative_error(newton_schulz(G.double(), 2), exact(G, 2)) < 1e-9
    G = decaying(*shape, smallest=0.02)
    U, _, Vh = torch.linalg.svd(G, full_matrices=False)
    assert relative_error(newton_schulz(G, 9, coefficients="polar_express"), U @ Vh) < 1e-3


def test_polar_express_lifts_small_singular_values_further():
    G = decaying(32, 96, smallest=3e-3)
    polar = torch.linalg.svdvals(newton_schulz(G, coefficients="polar_express"))
    assert 0.85 < polar.min() < polar.max() < 1.15
    assert torch.linalg.svdvals(newton_schulz(G)).min() < 0.75


def test_awkward_gradients_give_finite_right_updates():
    G, rank_one = torch.randn(16, 48), torch.randn(16, 1) @ torch.randn(1, 48)
    assert not first_update(0 * G, eps=1e-60).any()  # an eps that fp32 lacks
    assert newton_schulz(torch.ones(3, 0, 4)).shape == (3, 0, 4)
    for grad in (G * 1e-25, G * 1e37, rank_one):
        assert relative_error(first_update(grad), exact(grad)) < 1e-3
    for dtype in (torch.bfloat16, torch.float16):
        assert relative_error(first_update(G.to(dtype)), exact(G)) < 0.05
    with torch.autocast("cpu", torch.bfloat16):
        assert relative_error(first_update(G), exact(G)) < 1e-3


@pytest.mark.parametrize("dtype, least, most", [("float16", 1e-3, 0.04), ("bfloat16", 0.04, 0.25)])
def test_ns_dtype_sets_the_precision(dtype, least, most):
    G = decaying(4, 32, 128)
    assert least < relative_error(first_update(G, ns_dtype=dtype), exact(G)) < most


@pytest.mark.parametrize("capability, dtype", [((7, 5), torch.float32), ((8, 6), torch.float16)])
def test_from_ampere_on_a_card_iterates_in_fp16(monkeypatch, capability, dtype):
    monkeypatch.setattr(torch.cuda, "get_device_capability", lambda device: capability)
    G = SimpleNamespace(dtype=torch.float32, is_cuda=True, device=torch.device("cuda"))
    assert _precision("auto", G) == dtype


def test_stacks_and_filters_are_updated_like_their_matrices_in_bounded_batches():
    params = zeros((64, 16, 4), (3, 64, 64), (64, 4, 4, 4), *[(64, 64)] * 300)
    params[2].data = params[2].data.to(memory_format=torch.channels_last)
    optimizer = Muon([dict(params=params[0], flatten=True), dict(params=params[1:])], lr=1)
    for p in params:
        p.grad = torch.randn_like(p)
    with Operations() as operations:
        optimizer.step()
    assert max(x.numel() for operation in operations.seen for x in operation.results) <= 2**20
    for p in params:
        expected = -1.6 * exact(p.grad.reshape(-1, 64, 64))
        assert relative_error(p.reshape(-1, 64, 64), expected) < 1e-3


@pytest.mark.parametrize("nesterov", [True, False])
def test_a_step_overwrites_no_gradient_or_momentum_and_skips_a_missing_gradient(nesterov):
    p, skipped = nn.Parameter(torch.ones(8, 8)), nn.Parameter(torch.ones(8, 8))
    optimizer = Muon([p, skipped], momentum=0.75, nesterov=nesterov)
    grad = torch.randn(8, 8)
    optimizer.step(closure=lambda: p.backward(grad))
    assert torch.equal(p.grad, grad) and skipped.eq(1).all()
    torch.testing.assert_close(optimizer.state[p]["momentum"], grad / 4)


# ---- Against torch's optimizers ----


def two_groups(cls, params):
    first = dict(params=params[:1], adjust_lr_fn="match_rms_adamw", ns_coefficients=CUBIC)
    optimizer = cls([first], lr=0.1, momentum=0.9, adjust_lr_fn=None)
    optimizer.add_param_group(dict(params=params[1:]))
    return optimizer


@pytest.mark.parametrize(
    "make",
    [
        lambda cls, p: cls(zip(["wide", "tall"], p), torch.tensor(0.1), adjust_lr_fn=None),
        lambda cls, p: cls(p, eps=1e-3, ns_steps=2, adjust_lr_fn="original"),
        lambda cls, p: cls(p, 0.5, 0.9, 0.6, False, (2, -1.5, 0.5), 1e-7, 3, "match_rms_adamw"),
        two_groups,
    ],
)
def test_a_call_written_for_torchs_muon_gives_its_steps(make):
    ours, theirs = zeros((12, 30), (30, 12)), zeros((12, 30), (30, 12))
    expected = moved(make(torch.optim.Muon, theirs), theirs, size=1e-4)
    assert relative_error(moved(make(Muon, ours), ours, size=1e-4), expected) < BF16_ERROR


@pytest.mark.parametrize(
    "scaling, factor", [(None, 0.2 * 30**0.5), ("spectral_unclamped", (12 / 30) ** 0.5)]
)
def test_a_scaling_is_a_multiple_of_torchs_step(scaling, factor):
    ours, theirs = zeros((12, 30)), zeros((12, 30))
    expected = factor * moved(torch.optim.Muon(theirs), theirs)
    assert relative_error(moved(Muon(ours, scaling=scaling), ours), expected) < BF16_ERROR


@pytest.mark.parametrize("wrap", [lambda optimizer: optimizer, MasterWeights])
@pytest.mark.parametrize("cls, error", [(Muon, 0), (torch.optim.Muon, BF16_ERROR)])
def test_our_saved_state_or_torchs_continues_to_the_same_steps(tmp_path, cls, error, wrap):
    params = zeros((12, 30), (30, 12))
    moved(first := two_groups(cls, params), params)
    torch.save(first.state_dict(), tmp_path / "state")
    twins = copy.deepcopy(params)
    second = wrap(Muon([dict(params=[p]) for p in twins]))
    second.load_state_dict(torch.load(tmp_path / "state"))
    assert relative_error(moved(second, twins, [3, 4]), moved(first, params, [3, 4])) <= error


@pytest.mark.parametrize("cycled", [False, True])
def test_the_adamw_half_is_torchs_adamw_also_when_a_scheduler_cycles_its_momentum(cycled):
    ours, theirs = zeros(5, (3, 4)), zeros(5, (3, 4))
    same = dict(lr=0.1, betas=(0.8, 0.9), eps=0.01, weight_decay=0.2)
    pair = Muon([dict(params=ours, use_muon=False, **same)]), torch.optim.AdamW(theirs, **same)
    cycle = partial(torch.optim.lr_scheduler.OneCycleLR, max_lr=0.1, total_steps=9)
    schedulers = map(cycle, pair) if cycled else []
    steppers = [*pair, *schedulers]
    for step in range(6):
        for a, b in zip(ours, theirs):
            a.grad = b.grad = None if (step, a.ndim) == (2, 1) else torch.randn_like(a)
        for stepper in steppers:
            stepper.step()
    torch.testing.assert_close(ours, theirs)


# ---- Which parameter gets which rule ----


def routes(model, **options):
    """name -> "muon", "adamw", or "plain" for AdamW without decay"""
    return {
        name: "muon" if group["use_muon"] else "plain" if "weight_decay" in group else "adamw"
        for group in split_parameters(model, **options)
        for name in group["param_names"]
    }


def muons(model):
    return {name for name, route in routes(model).items() if route == "muon"}


@pytest.mark.parametrize("vocab_size", [11, 96, 128])  # also the rows of kv_up and of the MLP
def test_muon_gets_kimis_hidden_matrices_and_nothing_with_a_row_for_each_token(vocab_size):
    model = Kimi(ModelConfig(vocab_size=vocab_size, q_rank=8))
    expected = {n: "muon" if p.ndim > 1 else "plain" for n, p in model.named_parameters()}
    assert routes(model) == expected | {"embed.weight": "adamw", "head.weight": "adamw"}
    hidden = muons(model)
    model.second = nn.Linear(64, vocab_size)
    model.third = nn.Linear(64, vocab_size)
    model.deep = nn.ModuleList([nn.Sequential(nn.Linear(64, 64), nn.Linear(64, vocab_size))])
    model.positions = nn.Parameter(torch.ones(64, 64))
    model.blocks[0].position_embeddings = nn.Parameter(torch.ones(1, 5, 64))
    model.blocks[0].attn.values = nn.Parameter(torch.ones(vocab_size, 64))
    model.blocks[1].trigrams = nn.Parameter(torch.ones(4096, 8))
    assert muons(model) == hidden | {"deep.0.0.weight"}


@pytest.mark.parametrize(
    "before, after",
    [
        (dict(classifier=nn.Bilinear(4, 4, 3)), {}),
        (dict(norm=nn.LayerNorm((5, 4))), dict(out=nn.ConvTranspose2d(4, 3, 2))),
        (dict(depthwise=nn.Conv1d(4, 4, 3, groups=4)), dict(out=nn.Linear(4, 3))),
        (dict(tokens=nn.Embedding(4, 4)), dict(head=nn.Linear(4, 4))),  # as wide as the vocabulary
    ],
)
def test_heads_norms_and_depthwise_filters_stay_out_of_muon(before, after):
    model = nn.ModuleDict(before | {"hidden": nn.Linear(4, 4)} | after)
    assert muons(model) == {"hidden.weight"}


def test_keywords_include_and_exclude_choose_in_anyones_model():
    model = nn.ModuleDict(dict(a=nn.Embedding(9, 4), multihead=nn.Linear(4, 4)))
    model.Conv = nn.Conv1d(4, 4, 3, bias=False)
    model.frozen = nn.Linear(4, 4).requires_grad_(False)
    model.tied = nn.Linear(4, 9, bias=False)
    model.tied.weight = model.a.weight
    usual = {"a.weight": "adamw", "multihead.weight": "muon", "multihead.bias": "plain"}
    assert routes(model) == usual | {"Conv.weight": "muon"}
    assert [g["param_names"] for g in split_parameters(model) if g["flatten"]] == [["Conv.weight"]]
    only = routes(model, include=model.multihead.parameters(), exclude=[model.multihead.bias])
    assert only == {"multihead.weight": "muon"}

    model.multihead.adamw_keywords = ("weight",)
    with pytest.warns(UserWarning, match="'wieght' is in no"):
        chosen = routes(model, adamw_keywords=["cONV", "wieght"], no_decay_keywords="Conv")
    assert chosen == usual | {"Conv.weight": "plain", "multihead.weight": "adamw"}


def test_create_optimizer_gives_each_group_its_settings_and_an_added_one_too():
    model = nn.Sequential(nn.Linear(8, 8), nn.Linear(8, 2))
    optimizer = create_optimizer(model, "adamw", 0.2, adamw_learning_rate=0.1, betas=(0.5, 0.6))
    optimizer.add_param_group(dict(params=zeros((2, 2)), param_names=["added"]))
    assert [group["lr"] for group in optimizer.param_groups] == [0.2, 0.1, 0.1, 0.2]
    assert {(g["use_muon"], g["betas"]) for g in optimizer.param_groups} == {(False, (0.5, 0.6))}


@pytest.mark.parametrize("wrap", [lambda optimizer: optimizer, MasterWeights])
def test_a_saved_states_own_routing_wins(wrap):
    """The first release gave a last convolution to Muon."""
    model = nn.Sequential(nn.Conv2d(3, 8, 3), nn.Conv2d(8, 8, 3), nn.Conv2d(8, 4, 3))
    named = list(model.named_parameters())
    filters = dict(params=named[0::2], flatten=True)
    biases = dict(params=named[1::2], use_muon=False, weight_decay=0.0)
    moved(old := wrap(Muon([filters, biases], lr=0.1)), [*model.parameters()])
    new = wrap(create_optimizer(twin := copy.deepcopy(model)))
    with pytest.warns(UserWarning, match="between Muon and AdamW"):
        new.load_state_dict(copy.deepcopy(old.state_dict()))
    torch.testing.assert_close(moved(new, [*twin.parameters()]), moved(old, [*model.parameters()]))


# ---- Mistakes ----

BAD = dict(lr=-1, momentum=1, weight_decay=torch.nan, ns_steps=0, eps=0, backend="cuda")
BAD |= dict(ns_coefficients=(1, 2), scaling="x", ns_dtype="", nesterov="false", adjust_lr_fn="x")


@pytest.mark.parametrize("name", BAD)
def test_a_bad_argument_is_named_and_its_group_is_not_kept(name):
    with pytest.raises(ValueError, match=name):
        Muon(zeros((2, 2)), **{name: BAD[name]})
    muon = Muon(zeros((2, 2)))
    with pytest.raises(ValueError, match=name):
        muon.add_param_group({"params": zeros((2, 2)), name: BAD[name]})
    assert len(muon.param_groups) == 1


def load_from(cls, model, **options):
    Muon([model.weight]).load_state_dict(cls([model.weight], **options).state_dict())


@pytest.mark.parametrize(
    "misuse, message",
    [
        (lambda model: Muon(model.parameters()), "use_muon=False"),
        (lambda model: Muon([model.weight], scaling="adamw", adjust_lr_fn=None), "differ"),
        (lambda model: create_optimizer(model.parameters()), "not parameters"),
        (lambda model: create_optimizer(model, lr=1), "learning_rate, not lr"),
        (lambda model: create_optimizer(model, "adamw", eps=1e-5), "adamw_eps"),
        (lambda model: split_parameters(model, exclude=["weight"]), "not their names"),
        (lambda model: load_from(torch.optim.AdamW, model), "another optimizer"),
        (lambda model: load_from(torch.optim.Muon, model, momentum=1.5), "momentum"),
        (lambda _: newton_schulz(torch.ones(3)), "rows, cols"),
        (lambda _: first_update(torch.eye(2).half(), use_muon=False), "fp16"),
        (lambda _: first_update(torch.eye(2).to_sparse()), "sparse"),
        (lambda _: first_update(torch.eye(2).cfloat(), use_muon=False), "complex"),
    ],
)
def test_misuse_is_explained(misuse, message):
    with pytest.raises(ValueError, match=message):
        misuse(nn.Linear(2, 2))


def test_the_two_files_work_when_copied_alone(tmp_path):
    for name in ("model.py", "optimizer.py"):
        shutil.copy(ROOT / name, tmp_path)
    program = """if True:
        import sys
        sys.modules["nanokimi"] = sys.modules["triton"] = None
        import torch, model, optimizer
        net, idx = model.Kimi(model.ModelConfig(vocab_size=9)), torch.arange(9)[None]
        muon, first = optimizer.create_optimizer(net), net(idx, idx)[1]
        first.backward(), muon.step()
        assert net(idx, idx)[1] < first
    """
    assert python("-c", program, cwd=tmp_path, env={"PYTHONPATH": ""}).returncode == 0
