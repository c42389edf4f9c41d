"""Muon against the SVD, float64 and torch's own optimizers."""

import copy
import io
import shutil
import subprocess
import sys
from types import SimpleNamespace

import pytest
import torch
from conftest import ROOT, Operations
from spectra import decaying, exact, relative_error
from torch import nn

import optimizer as optimizer_py
from model import Kimi, ModelConfig
from nanokimi import MasterWeights, shard_muon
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
def test_the_iteration_is_the_polynomial_of_the_singular_values(shape, steps):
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
        expected = -1.6 * exact(p.grad.reshape(-1, 64, 64))
        assert relative_error(p.reshape(-1, 64, 64), expected) < 1e-3


def test_operations_grow_with_the_shapes_not_the_parameters_and_scratch_is_bounded():
    def watch(count):
        params = [nn.Parameter(torch.ones(32, 64)) for _ in range(count)]
        for p in params:
            p.grad = torch.randn_like(p)
        optimizer = Muon([dict(params=params[::2]), dict(params=params[1::2], use_muon=False)])
        optimizer.step()
        with Operations() as operations:
            optimizer.step()
        launched = [operation for operation in operations.seen if not operation.func.is_view]
        return len(launched), max(x.numel() for each in launched for x in each.results)

    assert watch(4)[0] == watch(100)[0]
    assert watch(1100)[1] == watch(2200)[1]


@pytest.mark.parametrize("shape", [(16, 16), (16, 48)])
def test_awkward_gradients_give_finite_right_updates(shape):
    def update(grad):
        return after_steps(lambda p: Muon(p, lr=1), torch.zeros_like(grad), [grad])

    G, rank_one = torch.randn(shape), torch.randn(shape[0], 1) @ torch.randn(1, shape[1])
    scale = -0.2 * shape[1] ** 0.5
    assert not update(torch.zeros(shape)).any()
    assert not newton_schulz(torch.zeros(shape), eps=1e-60).any()  # an eps that fp32 lacks
    assert newton_schulz(torch.ones(3, 0, 4)).shape == (3, 0, 4)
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
     dict(backend="cuda"), dict(ns_coefficients="x"), dict(scaling="x"), dict(ns_dtype=""),
     dict(ns_steps=10**9), dict(nesterov="false"), dict(adjust_lr_fn="x"),
     dict(ns_coefficients=(1, 2)), dict(ns_coefficients=[1, 2, "3"]), dict(lr=torch.ones(2)),
     dict(ns_coefficients=(1, 2, torch.nan)), dict(scaling="adamw", adjust_lr_fn=None)],
)  # fmt: skip
def test_bad_arguments_are_named_in_defaults_and_in_groups(bad):
    p = nn.Parameter(torch.ones(2, 2))
    with pytest.raises(ValueError, match=next(iter(bad))):
        Muon([p], **bad)
    if len(bad) == 1:
        with pytest.raises(ValueError, match=next(iter(bad))):
            Muon([dict(params=[p], **bad)])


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


def muons(model=None, **modules):
    found = routes(model or nn.ModuleDict(modules))
    return {name for name in found if found[name] == "muon"}


@pytest.mark.filterwarnings("error")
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
    model = nn.Module()
    model.position_embeddings = nn.Parameter(torch.ones(1, 5, 4))
    model.token, model.norm = nn.Parameter(torch.ones(1, 4)), nn.LayerNorm((5, 4))
    model.lm_head, model.mix = nn.Sequential(nn.Linear(4, 7)), nn.Linear(4, 4)
    assert muons(model) == {"mix.weight"}
    encoder = nn.TransformerEncoder(nn.TransformerEncoderLayer(4, 2, 8, batch_first=True), 1)
    assert muons(encoder) == {name for name, p in encoder.named_parameters() if p.ndim == 2}


def step_on(grad, **group):
    p = nn.Parameter(torch.ones(2, 2, dtype=grad.dtype))
    p.grad = grad
    Muon([dict(params=[p], **group)]).step()


@pytest.mark.parametrize(
    "misuse, message",
    [
        (lambda model: Muon(model.parameters()), "use_muon=False"),
        (lambda model: create_optimizer(model.parameters()), "not parameters"),
        (lambda model: create_optimizer(model, lr=1), "learning_rate, not lr"),
        (lambda model: create_optimizer(model, "adamw", eps=1e-5), "adamw_eps"),
        (lambda model: split_parameters(model, include=["weight"]), "not their names"),
        (lambda model: split_parameters(model, exclude=["weight"]), "not their names"),
        (lambda _: newton_schulz(torch.ones(3)), "rows, cols"),
        (lambda _: newton_schulz(torch.eye(2).long()), "floating point"),
        (lambda _: newton_schulz(torch.eye(2).to_sparse()), "newton_schulz takes"),
        (lambda _: step_on(torch.eye(2).half(), use_muon=False), "fp16"),
        (lambda _: step_on(torch.eye(2).to_sparse()), "sparse"),
        (lambda _: step_on(torch.eye(2).cfloat(), use_muon=False), "complex"),
    ],
)
def test_misuse_is_explained(misuse, message):
    with pytest.raises(ValueError, match=message):
        misuse(nn.Linear(2, 2))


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


SCHEDULERS = [
    lambda optimizer: torch.optim.lr_scheduler.OneCycleLR(optimizer, 0.1, total_steps=9),
    lambda optimizer: torch.optim.lr_scheduler.CyclicLR(optimizer, 0.01, 0.1, step_size_up=3),
]


@pytest.mark.parametrize("schedule", SCHEDULERS)
def test_a_scheduler_cycles_the_momentum_of_both_halves(schedule):
    matrix, vector, matrix_alone, vector_alone = (
        nn.Parameter(torch.ones(shape)) for shape in [(4, 6), (5,)] * 2
    )
    mixed = Muon([dict(params=[matrix]), dict(params=[vector], use_muon=False)])
    muon = Muon([matrix_alone])
    adamw = torch.optim.AdamW([vector_alone], betas=(0.9, 0.95), weight_decay=0.1)
    schedulers = [schedule(optimizer) for optimizer in (mixed, muon, adamw)]
    momenta = set()
    for _ in range(8):
        matrix.grad = matrix_alone.grad = torch.randn(4, 6)
        vector.grad = vector_alone.grad = torch.randn(5)
        momenta.add(muon.param_groups[0]["momentum"])
        for scheduler in schedulers:
            scheduler.optimizer.step()
            scheduler.step()
    assert len(momenta) > 3
    assert torch.equal(matrix, matrix_alone)
    torch.testing.assert_close(vector, vector_alone)


def test_a_head_gets_adamw_whatever_its_layer():
    hidden = nn.Linear(4, 4)
    expected = {"hidden.weight"}
    assert muons(head=nn.Conv2d(4, 3, 1), hidden=hidden) == expected
    assert muons(classifier=nn.Bilinear(4, 4, 3), hidden=hidden) == expected
    assert muons(hidden=hidden, out=nn.ConvTranspose2d(4, 3, 2)) == expected
    assert muons(hidden=hidden, head=nn.LayerNorm(4), out=nn.Linear(4, 3)) == expected
    blocks = nn.ModuleList([nn.Sequential(nn.Conv1d(4, 4, 3))])
    assert muons(out=nn.Linear(4, 3), blocks=blocks) == {"blocks.0.0.weight"}

    embedding, tied = nn.Embedding(3, 4), nn.Linear(4, 3)
    tied.weight = embedding.weight
    assert muons(embedding=embedding, head=tied, hidden=hidden) == expected


def test_a_module_can_send_its_own_parameters_to_adamw():
    mixer = nn.ModuleDict(dict(conv=nn.Conv1d(4, 4, 3, groups=4, bias=False)))
    mixer.dt_bias = nn.Parameter(torch.ones(2, 2))
    mixer.per_head = nn.Parameter(torch.ones(2, 2, 4))
    other = nn.Conv1d(4, 4, 3, bias=False)
    model = nn.ModuleDict(dict(mixer=mixer, conv=other, head=nn.Linear(4, 3, bias=False)))
    assert routes(model)["mixer.conv.weight"] == "adamw"  # its filters are depthwise
    with pytest.warns(UserWarning, match="'wieght' is in no"):
        split_parameters(model, adamw_keywords=["wieght"])

    mixer.adamw_keywords = ("dt_bias",)
    mixer.no_decay_keywords = "dt_bias"
    assert routes(model) == {
        "mixer.conv.weight": "adamw",
        "mixer.dt_bias": "plain",
        "mixer.per_head": "muon",
        "conv.weight": "muon",
        "head.weight": "adamw",
    }


@pytest.mark.parametrize(
    "dtype, least, most", [("float32", 0, 1e-3), ("float16", 1e-3, 0.04), ("bfloat16", 0.04, 0.25)]
)
def test_ns_dtype_sets_the_precision_and_stays_stable_on_a_wide_matrix(dtype, least, most):
    G = decaying(4, 32, 128)
    update = after_steps(lambda p: Muon(p, lr=1, ns_dtype=dtype), 0 * G, [G]) / (-0.2 * 128**0.5)
    assert least < relative_error(update, exact(G)) < most
    assert torch.linalg.svdvals(update).max() < 1.25


@pytest.mark.parametrize("capability, dtype", [((7, 5), torch.float32), ((8, 6), torch.float16)])
def test_from_ampere_on_a_card_iterates_in_fp16(monkeypatch, capability, dtype):
    monkeypatch.setattr(torch.cuda, "get_device_capability", lambda device: capability)
    G = SimpleNamespace(dtype=torch.float32, is_cuda=True, device=torch.device("cuda"))
    assert optimizer_py._precision("auto", G) == dtype


def descend(model, optimizer):
    optimizer.zero_grad()
    sum((p - 1).square().sum() for p in model.parameters()).backward()
    optimizer.step()


@pytest.mark.parametrize("wrap", [lambda optimizer: optimizer, MasterWeights])
def test_a_saved_states_own_routing_wins(wrap):
    """The first release gave a last convolution to Muon."""
    model = nn.Sequential(nn.Conv2d(3, 8, 3), nn.Conv2d(8, 8, 3), nn.Conv2d(8, 4, 3))
    named = list(model.named_parameters())
    filters = dict(params=named[0::2], flatten=True)
    biases = dict(params=named[1::2], use_muon=False, weight_decay=0.0)
    old = wrap(Muon([filters, biases], lr=0.1))
    descend(model, old)
    twin = copy.deepcopy(model)
    new = wrap(create_optimizer(twin))
    with pytest.warns(UserWarning, match="1 of the parameters change between Muon and AdamW"):
        new.load_state_dict(copy.deepcopy(old.state_dict()))
    descend(model, old), descend(twin, new)
    torch.testing.assert_close(twin.state_dict(), model.state_dict())


def test_another_optimizers_state_is_refused_or_named():
    model = nn.Sequential(nn.Linear(4, 4), nn.Linear(4, 2))
    muon = create_optimizer(model)
    before = muon.state_dict()
    groups = [dict(params=group["params"]) for group in muon.param_groups]
    for cls in (torch.optim.AdamW, torch.optim.SGD):
        with pytest.raises(ValueError, match="saved by another optimizer"):
            muon.load_state_dict(cls(groups).state_dict())
    assert muon.state_dict() == before
    with pytest.warns(UserWarning, match="between Muon and AdamW"):
        muon.load_state_dict(create_optimizer(model, "adamw").state_dict())


def test_an_added_group_follows_the_optimizer_and_a_refused_one_is_not_kept():
    model = nn.Linear(4, 4)
    groups = [dict(params=[model.bias], lr=0.5)]
    adamw = create_optimizer(groups, "adamw", betas=(0.5, 0.6), adamw_eps=0.1)
    assert adamw.param_groups[0]["lr"] == 0.5 and set(groups[0]) == {"params", "lr"}
    adamw.add_param_group(dict(params=model.weight))
    added = adamw.param_groups[-1]
    assert (added["use_muon"], added["betas"], added["eps"]) == (False, (0.5, 0.6), 0.1)

    muon = Muon([model.weight])
    with pytest.raises(ValueError, match="Muon takes matrices"):
        muon.add_param_group(dict(params=model.bias))
    assert len(muon.param_groups) == 1


@pytest.mark.parametrize("method", ["step", "adamw_update"])
def test_sharding_refuses_a_subclass_that_it_would_bypass_whatever_its_name(method):
    def replacement(self, *args):
        pass

    replacement.__qualname__ = f"Muon.{method}"
    with pytest.raises(TypeError, match="keeps step"):
        shard_muon(type("Muon", (Muon,), {method: replacement})([nn.Parameter(torch.ones(2, 2))]))


@pytest.mark.parametrize("vocab_size", [11, 96, 128])  # also the rows of kv_up and of the MLP
def test_whatever_has_a_row_for_each_token_stays_out_of_muon(vocab_size):
    model = Kimi(ModelConfig(vocab_size=vocab_size))
    hidden = {name for name, p in model.named_parameters() if p.ndim > 1 and "blocks" in name}
    model.second = nn.Linear(64, vocab_size)
    model.later = nn.ModuleList(nn.Linear(64, vocab_size) for _ in range(2))
    model.deep = nn.ModuleList([nn.Sequential(nn.Linear(64, 64), nn.Linear(64, vocab_size))])
    model.sparse = nn.Embedding(50, 64, sparse=True)
    model.positions = nn.Parameter(torch.ones(64, 64))
    model.blocks[0].attn.values = nn.Parameter(torch.ones(vocab_size, 64))
    model.blocks[1].trigrams = nn.Parameter(torch.ones(4096, 8))
    assert muons(model) == hidden | {"deep.0.0.weight"}


def test_a_hidden_layer_that_is_as_wide_as_the_vocabulary_stays_with_muon():
    layers = dict(up=nn.Linear(4, 9), down=nn.Linear(9, 4), head=nn.Linear(4, 9))
    assert muons(**layers) == {"up.weight", "down.weight"}
    blocks = nn.ModuleList([nn.Sequential(nn.Linear(4, 9), nn.Linear(9, 4), nn.Linear(4, 9))])
    assert len(muons(tokens=nn.Embedding(9, 4), out=nn.Linear(4, 9), blocks=blocks)) == 3
    bare = nn.Module()
    bare.table, bare.up, bare.down = (nn.Parameter(torch.ones(s)) for s in [(9, 4), (8, 4), (4, 8)])
    assert routes(bare) == {"table": "adamw", "up": "muon", "down": "muon"}
