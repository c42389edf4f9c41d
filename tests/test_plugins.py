import traceback

import numpy as np
import pytest
import torch
from conftest import (
    Operations,
    assert_resumes_exactly,
    build_model,
    build_optimizer,
    built,
    optimizer_of,
    world_of,
)
from torch._subclasses import FakeTensorMode

from nanokimi.errors import UserError
from nanokimi.loader import load
from nanokimi.plugins import optimizers

LR, DECAY, MOMENTUM = 0.03, 0.4, 0.8
SHAPES = [(7, 4), (4, 7), (3, 7, 4), (5, 5)]  # the stack is batched with the first
PLAIN = """import torch
def create(params, lr, weight_decay, dampening=0.0):
    return torch.optim.SGD(params, lr, 0.9, dampening, weight_decay)
"""
PASSES_ON = """import torch
def create(params, lr, weight_decay, **args):
    return torch.optim.SGD(params, lr, **args)
"""


def orthogonal(G):
    U, s, Vt = np.linalg.svd(G / np.linalg.norm(G), full_matrices=False)
    for _ in range(5):
        s = 3.4445 * s - 4.7750 * s**3 + 2.0315 * s**5
    return U * s @ Vt


def muon_directions(grads):
    M = 0
    for G in grads:
        M = MOMENTUM * M + G
        yield orthogonal(G + MOMENTUM * M)


def normuon(W, grads):
    v = 0
    for U in muon_directions(grads):
        v = 0.95 * v + 0.05 * (U**2).mean(1 if len(W) >= len(W.T) else 0, keepdims=True)
        even = U / np.sqrt(v)
        even *= np.linalg.norm(U) / np.linalg.norm(even)
        W = W - LR * (0.2 * max(W.shape) ** 0.5 * even + DECAY * W)
    return W


def cautious_muon(W, grads):
    for U in muon_directions(grads):
        W = W - LR * (0.2 * max(W.shape) ** 0.5 * U + DECAY * W * (U * W >= 0))
    return W


def lion(W, grads):
    M = 0
    for G in grads:
        W = W - LR * (np.sign(0.9 * M + 0.1 * G) + DECAY * W)
        M = 0.99 * M + 0.01 * G
    return W


def soap(W, grads):
    first, M, V = grads[0], 0, 0
    L, R = 0.1 * first @ first.T, 0.1 * first.T @ first
    QL, _, QRt = np.linalg.svd(first)
    QR = QRt.T
    for t, G in enumerate(grads[1:], 1):
        M, V = 0.7 * M + 0.3 * G, 0.9 * V + 0.1 * (QL.T @ G @ QR) ** 2
        N = QL.T @ M @ QR / (1 - 0.7**t) / (np.sqrt(V / (1 - 0.9**t)) + 1e-8)
        W = W - LR * (QL @ N @ QR.T + DECAY * W)
        L, R = 0.9 * L + 0.1 * G @ G.T, 0.9 * R + 0.1 * G.T @ G
        if t % 3 == 0:
            QL, QR = np.linalg.qr(L @ QL)[0], np.linalg.qr(R @ QR)[0]
    return W


def soap_muon(W, grads):
    def orthogonal(X):
        U, s, Vt = np.linalg.svd(X, full_matrices=False)
        s = s / (s**4).sum() ** 0.25
        for _ in range(12):
            s = 2 * s - 1.5 * s**3 + 0.5 * s**5
        return U * s @ Vt

    M = V = L = R = 0
    A = B = None
    for G in grads:
        M = MOMENTUM * M + (1 - MOMENTUM) * G
        N = (1 - MOMENTUM) * G + MOMENTUM * M
        if A is not None:
            Z = A.T @ N @ B
            V = 0.9 * V + 0.1 * Z**2
            N = A @ (Z / np.sqrt(np.maximum(V, 1e-16))) @ B.T
        W = W - LR * (0.2 * max(W.shape) ** 0.5 * orthogonal(N) + DECAY * W)
        L, R = 0.9 * L + 0.1 * G @ G.T, 0.9 * R + 0.1 * G.T @ G
        if A is None:
            A, B = np.linalg.svd(L)[0], np.linalg.svd(R)[0]
        else:
            rows, cols = np.argsort(-np.diag(A.T @ L @ A)), np.argsort(-np.diag(B.T @ R @ B))
            V = V[rows][:, cols]
            A, B = np.linalg.qr(L @ A[:, rows])[0], np.linalg.qr(R @ B[:, cols])[0]
    return W


@pytest.mark.parametrize(
    "rule, shapes, changes",
    [
        (normuon, SHAPES, {}),
        (cautious_muon, SHAPES, {}),
        (lion, SHAPES, {}),
        # With two sides that differ by one at most, the eigenvectors are unique but for sign.
        (soap, [(5, 4), (3, 4, 5)], dict(beta1=0.7, beta2=0.9, optimizer_args={"refresh": 3})),
        (soap_muon, [(5, 4), (3, 4, 5), (4, 4)], {}),
    ],
)
def test_a_shipped_plugin_follows_its_rule(tiny, rule, shapes, changes):
    rng = np.random.default_rng(0)
    starts = [rng.normal(size=shape) for shape in shapes]
    grads = [rng.normal(size=(9, *shape)) for shape in shapes]
    params = [torch.nn.Parameter(torch.tensor(W)) for W in starts]
    muon = dict(momentum=MOMENTUM, nesterov=True, ns_steps=5, ns_coefficients="jordan")
    cfg = tiny(optimizer=rule.__name__, learning_rate=LR, weight_decay=DECAY, **muon, **changes)
    optimizer = optimizer_of(params, cfg)
    for step in range(9):
        for p, G in zip(params, grads):
            p.grad = torch.tensor(G[step])
        optimizer.step()
    for p, W, G in zip(params, starts, grads):
        stack = (-1, *W.shape[-2:])
        expected = map(rule, W.reshape(stack), G.reshape(9, *stack).swapaxes(0, 1))
        np.testing.assert_allclose(p.detach().reshape(stack), list(expected), atol=1e-6)


@pytest.mark.parametrize("name", ["normuon", "cautious_muon", "SOAP", "soap_muon", "lion", "NAdam"])
def test_resuming_is_exact(tiny, name):
    args = {"refresh": 2} if name == "SOAP" else {}
    assert_resumes_exactly(tiny(optimizer=name, optimizer_args=args, learning_rate=0.01))


def held(optimizer):
    return [p for group in optimizer.param_groups for p in group["params"]]


@pytest.fixture
def plugin(tmp_path, monkeypatch):
    def write(source):
        (tmp_path / "mine.py").write_text(source)
        return "mine.py"

    monkeypatch.chdir(tmp_path)
    return write


def test_a_plugin_gets_the_hidden_matrices_and_adamw_the_rest(tiny, plugin):
    cfg = tiny(optimizer=plugin(PLAIN), optimizer_args={"dampening": 0.5}, adamw_learning_rate=0.7)
    model, optimizer = built(cfg)
    own, adamw = optimizer.parts
    rest = {p for p in model.parameters() if p.ndim == 1} | {model.embed.weight, model.head.weight}
    assert set(held(adamw)) == rest and set(held(own)) == set(model.parameters()) - rest
    assert own.param_groups[0]["dampening"] == 0.5
    assert {group["lr"] for group in adamw.param_groups} == {0.7}


def test_a_plugin_can_ask_for_everything(tiny, plugin):
    cfg = tiny(optimizer=plugin(PLAIN + "all_parameters = True"), weight_decay=0.3)
    model, optimizer = built(cfg)
    assert isinstance(optimizer, torch.optim.SGD)
    assert set(held(optimizer)) == set(model.parameters())
    decays = {(p.ndim > 1, g["weight_decay"]) for g in optimizer.param_groups for p in g["params"]}
    assert decays == {(True, 0.3), (False, 0.0)}


def test_the_groups_say_what_each_parameter_is_so_that_muon_can_take_them(tiny, plugin):
    source = """from nanokimi import Muon
all_parameters = True
def create(params, lr, weight_decay, momentum):
    return Muon(params, lr, weight_decay, momentum)"""
    same = dict(learning_rate=0.02, adamw_learning_rate=0.1, beta1=0.9)
    model, optimizer = built(tiny(optimizer=plugin(source), **same))
    for group in optimizer.param_groups:
        assert list(map(id, map(model.get_parameter, group["param_names"]))) == list(
            map(id, group["params"])
        )
    theirs = descend(tiny(optimizer="mine.py", **same))
    torch.testing.assert_close(theirs, descend(tiny(**same)), rtol=0, atol=0)


def test_only_an_argument_without_a_default_takes_a_setting(tiny, plugin):
    source = """import torch
def create(params, lr, weight_decay, beta1, beta2=0.5):
    return torch.optim.Adam(params, lr, (beta1, beta2))"""
    _, optimizer = built(tiny(optimizer=plugin(source), beta1=0.1, beta2=0.2))
    assert optimizer.param_groups[0]["betas"] == (0.1, 0.5)


def test_a_plugin_that_takes_everything_may_rescale_the_rate_and_the_decay(tiny, plugin):
    source = """import torch
all_parameters = True
def create(params, lr, weight_decay):
    return torch.optim.AdamW(params, lr / 2, weight_decay=weight_decay * 2)"""
    _, optimizer = built(tiny(optimizer=plugin(source), learning_rate=1, weight_decay=0.25))
    found = {(g["lr"], g["weight_decay"]) for g in optimizer.param_groups}
    assert found == {(0.5, 0.5), (0.5, 0)}


def test_our_own_arguments_reach_their_half(tiny):
    _, optimizer = built(tiny(optimizer_args={"adamw_eps": 0.5, "scaling": "original"}))
    muon, *adamw = optimizer.param_groups
    assert (muon["scaling"], muon["eps"]) == ("original", 1e-30)
    assert {group["eps"] for group in adamw} == {0.5}


@pytest.mark.parametrize(
    "name, args, message",
    [
        ("muon", {"scaling": "big"}, "scaling.* must be in"),
        ("muon", {"eps": 1}, "'eps'.*adamw_eps"),
        ("adam", {"weight_decay": 1}, "--weight_decay"),
        ("lion", {"lr": 1}, "--learning_rate"),
        ("lion", {"beta1": (0, 9)}, r"it is given.*'beta1': \(0, 9\)"),
        ("soap", {"beta2": "high"}, "not supported.*high"),
        ("soap_muon", {"scaling": [1]}, "unhashable.*scaling"),
    ],
)
def test_an_argument_that_would_mislead_is_refused(tiny, name, args, message):
    with pytest.raises(UserError, match=message):
        built(tiny(optimizer=name, optimizer_args=args))


@pytest.mark.parametrize("overflow", [False, True])
def test_loss_scaling_steps_both_parts_or_neither(tiny, overflow):
    cfg = tiny(optimizer="normuon", dtype="float16")
    world = world_of(cfg)
    model = world.place(build_model(cfg, 20))
    optimizer = world.place_optimizer(build_optimizer(model, cfg))
    before = [p.clone() for p in model.parameters()]
    world.scaler.scale(sum(p.sum() for p in model.parameters())).backward()
    assert model.norm.weight.grad[0] == 2**16
    model.norm.weight.grad[0] *= torch.inf if overflow else 1
    world.scaler.unscale_(optimizer)
    norm = torch.nn.utils.clip_grad_norm_(model.parameters(), torch.inf)
    assert overflow or norm**2 == pytest.approx(sum(p.numel() for p in before), rel=1e-4)
    world.scaler.step(optimizer)
    world.scaler.update()
    optimizer.zero_grad()
    assert {p.equal(old) for p, old in zip(model.parameters(), before)} == {overflow}
    assert all(p.grad is None for p in model.parameters())
    assert world.scaler.get_scale() == (2**15 if overflow else 2**16)


def descend(cfg):
    model, optimizer = built(cfg)
    for _ in range(3):
        sum((p - 1).square().sum() for p in model.parameters()).backward()
        optimizer.step()
        optimizer.zero_grad()
    return model.state_dict()


def test_a_torch_class_gets_decoupled_decay(tiny):
    same = dict(
        weight_decay=0.5, learning_rate=0.01, beta1=0.6, beta2=0.7, optimizer_args={"eps": 0.1}
    )
    ours = descend(tiny(optimizer="AdamW", **same))
    for name in ("adam", "torch.optim.AdamW"):
        torch.testing.assert_close(descend(tiny(optimizer=name, **same)), ours)


def test_every_torch_class_descends_or_is_refused(tiny):
    start = build_model(tiny(), 20).head.weight
    for name in (n for n, x in vars(torch.optim).items() if isinstance(x, type)):
        values = dict(optimizer=f"torch.optim.{name.upper()}", learning_rate=0.01, weight_decay=0)
        if name in ("LBFGS", "SparseAdam", "Muon", "Optimizer"):
            with pytest.raises(UserError, match="does not fit: it"):
                tiny(**values)
        else:
            assert (descend(tiny(**values))["head.weight"] > start).all(), name


@pytest.mark.parametrize(
    "source, args, message",
    [
        ("x = 1", {}, "mine.py: the file must define create"),
        ("def create(params, lr, weight_decay): raise ValueError('no')", {}, "mine.py: no$"),
        ("def create(params, lr, weight_decay, rank): pass", {}, "rank has no default"),
        ("def create(params, lr, weight_decay, rank): pass", {"rnak": 1}, "unexpected.*'rnak'"),
        (PASSES_ON, {"damping": 1}, "unexpected keyword argument 'damping'"),
        ("def create(params, lr, weight_decay): pass", {}, "must return a torch.optim.Optimizer"),
        (PLAIN, {"damping": 1}, "unexpected keyword argument 'damping'"),
    ],
)
def test_a_broken_plugin_is_explained(tiny, plugin, source, args, message):
    with pytest.raises(UserError, match=message):
        built(tiny(optimizer=plugin(source), optimizer_args=args))


@pytest.mark.parametrize(
    "name, message", [("saop", "muon.*soap.*sgd"), ("no.py", "'no.py' is not")]
)
def test_an_unknown_optimizer_is_explained(tiny, name, message):
    with pytest.raises(UserError, match=message):
        built(tiny(optimizer=name))


@pytest.mark.parametrize(
    "source, kind",
    [
        ("import no_such_package", ModuleNotFoundError),
        ("int('a bug, and no refusal')", ValueError),
        ("def create(params, lr, weight_decay): 1 / 0", ZeroDivisionError),
        ("def create(params, lr, weight_decay): sorted([], rev=1)", TypeError),
    ],
)
def test_a_bug_in_a_plugin_keeps_its_traceback(tiny, plugin, source, kind):
    with pytest.raises(kind) as caught:
        built(tiny(optimizer=plugin(source)))
    assert 'mine.py", line 1' in "".join(traceback.format_tb(caught.tb))


def test_a_syntax_error_names_its_line(tiny, plugin):
    with pytest.raises(SyntaxError, match="mine.py, line 2"):
        built(tiny(optimizer=plugin("x = 1\ndef create(:")))


def test_a_plugin_in_utf16_imports_the_module_beside_it(tiny, tmp_path):
    folder = tmp_path / "elsewhere"
    folder.mkdir()
    (folder / "helper.py").write_text(PLAIN)
    (folder / "mine.py").write_text("from helper import create  # ü", encoding="utf-16")
    _, optimizer = built(tiny(optimizer=str(folder / "mine.py")))
    assert isinstance(optimizer.parts[0], torch.optim.SGD)


@pytest.mark.parametrize("name", ["normuon", "cautious_muon"])
def test_ns_dtype_reaches_the_plugins_that_are_built_on_muon(tiny, name):
    _, optimizer = built(tiny(optimizer=name, ns_dtype="bfloat16"))
    assert optimizer.param_groups[0]["ns_dtype"] == "bfloat16"
    assert "ns_dtype" not in optimizers.unused_settings(optimizers.rule_for(name), {})
    assert "ns_dtype" in optimizers.unused_settings(optimizers.rule_for("lion"), {})


def test_soap_muon_takes_zero_and_tiny_gradients_expert_by_expert():
    create = load(optimizers.shipped()["soap_muon"]).create
    W = torch.nn.Parameter(torch.zeros(3, 8, 2))
    optimizer = create([W], lr=1, weight_decay=0, momentum=0.9, scaling="original")
    W.grad = torch.eye(8, 2) * torch.tensor([0, 1e-20, 1e3]).view(3, 1, 1)
    optimizer.step()
    expected = torch.tensor([[0.0, 0], [2, 2], [2, 2]])  # sqrt(8 / 2)
    torch.testing.assert_close(torch.linalg.svdvals(W.detach()), expected)
    optimizer.step()
    assert W.isfinite().all() and not W[0].any()


@pytest.mark.parametrize("name", ["soap", "soap_muon"])
def test_soap_keeps_float64_off_an_apple_gpu(name):
    soap = load(optimizers.shipped()[name])
    with FakeTensorMode(), Operations() as operations:
        axes = soap.eigenvectors(torch.empty(4, 4, device="mps"))
    assert (axes.device.type, axes.dtype) == ("mps", torch.float32)
    made = [x for operation in operations.seen for x in operation.results]
    assert {x.device.type for x in made if x.dtype == torch.float64} == {"cpu"}
