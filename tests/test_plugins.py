"""Optimizers as files: the shipped ones against their rules in NumPy, and a user's own."""

import traceback

import numpy as np
import pytest
import torch
from conftest import Operations, assert_resumes_exactly, build_model, built, optimizer_of, write
from torch._subclasses import FakeTensorMode

from nanokimi.errors import UserError
from nanokimi.loader import load
from nanokimi.plugins import optimizers

LR, DECAY, MOMENTUM = 0.03, 0.4, 0.8
SHAPES = [(7, 4), (4, 7), (3, 7, 4), (5, 5)]  # the stack is batched with the first
PLAIN = """import torch
def create(params, lr, weight_decay, beta1, beta2=0.5, eps=0):
    return torch.optim.Adam(params, lr / 2, (beta1, beta2), eps, weight_decay * 2)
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


@pytest.mark.parametrize("name", ["normuon", "SOAP", "soap_muon", "NAdam"])
def test_resuming_is_exact(tiny, name):
    args = {"refresh": 2} if name == "SOAP" else {}
    assert_resumes_exactly(tiny(optimizer=name, optimizer_args=args, learning_rate=0.01))


def descend(cfg):
    model, optimizer = built(cfg)
    for _ in range(3):
        sum((p - 1).square().sum() for p in model.parameters()).backward()
        optimizer.step()
        optimizer.zero_grad()
    return model.state_dict()


@pytest.fixture
def plugin(tmp_path):
    return lambda source: write(tmp_path / "mine.py", source)


def test_a_plugin_gets_the_hidden_matrices_and_the_settings_that_it_has_no_default_for(
    tiny, plugin
):
    values = dict(optimizer_args={"eps": 0.3}, adamw_learning_rate=0.7, beta1=0.1, beta2=0.2)
    model, optimizer = built(tiny(optimizer=plugin(PLAIN), **values))
    (own,), adamw = (part.param_groups for part in optimizer.parts)
    rest = {p for p in model.parameters() if p.ndim == 1} | {model.embed.weight, model.head.weight}
    assert set(own["params"]) == set(model.parameters()) - rest
    assert (own["betas"], own["eps"]) == ((0.1, 0.5), 0.3)
    assert {p for group in adamw for p in group["params"]} == rest
    assert {group["lr"] for group in adamw} == {0.7}


def test_a_plugin_that_takes_everything_may_rescale_the_rate_and_the_decay(tiny, plugin):
    mine = plugin(PLAIN + "all_parameters = True")
    model, optimizer = built(tiny(optimizer=mine, learning_rate=1, weight_decay=0.25))
    found = {p: (g["lr"], g["weight_decay"]) for g in optimizer.param_groups for p in g["params"]}
    assert found == {p: (0.5, 0.5 if p.ndim > 1 else 0) for p in model.parameters()}


def test_the_groups_say_what_each_parameter_is_so_that_muon_can_take_them(tiny, plugin):
    mine = plugin("""from nanokimi import Muon
all_parameters = True
def create(params, lr, weight_decay, momentum):
    return Muon(params, lr, weight_decay, momentum)""")
    same = dict(learning_rate=0.02, adamw_learning_rate=0.1, beta1=0.9)
    theirs = descend(tiny(optimizer=mine, **same))
    torch.testing.assert_close(theirs, descend(tiny(**same)), rtol=0, atol=0)


@pytest.mark.parametrize("name", ["muon", "normuon", "cautious_muon"])
def test_ns_dtype_reaches_all_that_is_built_on_muon(tiny, name):
    _, optimizer = built(tiny(optimizer=name, ns_dtype="bfloat16"))
    assert optimizer.param_groups[0]["ns_dtype"] == "bfloat16"


@pytest.mark.parametrize("overflow", [False, True])
def test_loss_scaling_steps_both_parts_or_neither(tiny, overflow):
    model, optimizer = built(tiny(optimizer="normuon"))
    scaler, before = torch.amp.GradScaler("cpu"), [p.clone() for p in model.parameters()]
    scaler.scale(sum(p.sum() for p in model.parameters())).backward()
    model.norm.weight.grad[0] *= torch.inf if overflow else 1
    scaler.step(optimizer)
    assert {p.equal(old) for p, old in zip(model.parameters(), before)} == {overflow}


@pytest.mark.parametrize(
    "name, args, message",
    [
        ("lion", {"betass": 1}, "unexpected keyword argument 'betass'"),
        ("muon", {"eps": 1}, "'eps'.*adamw_eps"),
        ("adam", {"weight_decay": 1}, "--weight_decay"),
        ("soap", {"beta2": "high"}, "not supported.*high"),
        ("saop", {}, "muon.*soap.*sgd"),
        ("no.py", {}, "'no.py' is not"),
    ],
)
def test_a_wrong_name_or_argument_is_refused(tiny, name, args, message):
    with pytest.raises(UserError, match=message):
        built(tiny(optimizer=name, optimizer_args=args))


def test_a_torch_class_gets_decoupled_decay(tiny):
    same = dict(weight_decay=0.5, learning_rate=0.01, beta1=0.6, optimizer_args={"eps": 0.1})
    ours = descend(tiny(optimizer="AdamW", **same))
    torch.testing.assert_close(descend(tiny(optimizer="adam", **same)), ours)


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
    "source, message",
    [
        ("from optimizer import *\nclass Muon(Muon): pass", "mine.py: the file must define create"),
        ("def create(params, lr): pass", "unexpected keyword argument 'weight_decay'"),
        ("def create(params, lr, weight_decay, rank): pass", "rank has no default"),
        ("def create(params, lr, weight_decay): pass", "must return a torch.optim.Optimizer"),
    ],
)
def test_a_broken_plugin_is_explained(tiny, plugin, source, message):
    with pytest.raises(UserError, match=message):
        built(tiny(optimizer=plugin(source)))


@pytest.mark.parametrize(
    "source, kind",
    [
        ("int('a bug, and no refusal')", ValueError),
        ("def create(params, lr, weight_decay): sorted([], rev=1)", TypeError),
    ],
)
def test_a_bug_in_a_plugin_keeps_its_traceback(tiny, plugin, source, kind):
    with pytest.raises(kind) as caught:
        built(tiny(optimizer=plugin(source)))
    assert 'mine.py", line 1' in "".join(traceback.format_tb(caught.tb))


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
