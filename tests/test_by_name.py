"""--optimizer=package.Class, with small packages of our own and with two real ones."""

import sys
from copy import deepcopy

import prodigyopt
import pytest
import schedulefree
import torch
from conftest import (
    assert_resumes_exactly,
    assert_same_weights,
    build_optimizer,
    built,
    command,
    optimizer_of,
)

import nanokimi
import train
from nanokimi.comparison.code import version_of
from nanokimi.errors import UserError

PACKAGE = '''import collections, pickle, torch
def function(*args, **kwargs):
    raise SystemExit('never to be called')

class Plain(torch.optim.Optimizer):
    def __init__(self, params, lr=0.1, betas=(0.5, 0.5), momentum=0, weight_decay=0, **kwargs):
        defaults = dict(lr=lr, betas=betas, momentum=momentum, weight_decay=weight_decay)
        super().__init__(params, defaults | {"cautious": kwargs.get("cautious")})
    @torch.no_grad()
    def step(self):
        for group in self.param_groups:
            for p in group["params"]:
                if p.grad is not None:
                    self.update(p, self.state[p], group)
    def update(self, p, state, group):
        p -= group["lr"] * p.grad

class Normalized(Plain):
    def update(self, p, state, group):
        p -= group["lr"] * p.grad / (torch.linalg.matrix_norm(p.grad).item() + 1e-9)
class TheirMuon(Normalized):
    def update(self, p, state, group):
        assert group["use_muon"]
        super().update(p, state, group)

class Regrouping(Plain):
    def __init__(self, params, lr):
        super().__init__([g | {"params": [p]} for g in params[::-1] for p in g["params"]], lr)

class Unruly(Plain):
    """Replaces .data and keeps the old one, clears .grad, and has all kinds of state."""
    def __init__(self, params, lr):
        super().__init__(params, lr)
        self.count = 0
        self.defaults["rule"] = self.param_groups[0]["rule"] = abs
        for group in self.param_groups:
            for p in group["params"]:
                self.state[p]["start"] = p.detach().clone()
    def update(self, p, state, group):
        self.count += 1
        assert state.setdefault("name", "text") == "text"
        assert state.setdefault("ids", torch.arange(2)).dtype == torch.int64
        state.setdefault("recent", collections.deque(maxlen=2)).append(p.data)
        drift = p.data - state["recent"][0] + 0.01 * (state["start"] - p.data)
        p.data = p.data + 0.5 * drift - group["lr"] * p.grad / (1 + self.count / 10)
        p.grad = None
    def state_dict(self):
        return super().state_dict() | {"own": {"pickled": pickle.dumps(1)}}
    def load_state_dict(self, saved):
        assert pickle.loads(saved["own"]["pickled"]) == 1
        super().load_state_dict(saved)
        assert self.param_groups[0]["rule"] is abs

class Needy(Plain):
    def __init__(self, params, lr, steps): ...
class Objects(Plain):
    def update(self, p, state, group):
        state["helper"] = object()
'''


@pytest.fixture(autouse=True)
def package(tmp_path, monkeypatch):
    (tmp_path / "theirs.py").write_text(PACKAGE)
    monkeypatch.syspath_prepend(tmp_path)
    yield
    sys.modules.pop("theirs", None)


def test_each_expert_is_a_matrix_of_its_own_and_a_filter_stays_whole(tiny):
    stack = torch.nn.Parameter(torch.zeros(3, 4, 5))
    stack.grad = torch.randn(3, 4, 5) * torch.tensor([1, 10, 100]).view(3, 1, 1)
    optimizer_of([stack], tiny(optimizer="theirs.TheirMuon", learning_rate=0.5)).step()
    torch.testing.assert_close(torch.linalg.matrix_norm(stack.detach()), torch.full((3,), 0.5))

    filters = torch.nn.ModuleList([torch.nn.Sequential(torch.nn.Conv1d(4, 3, 5, bias=False))])
    optimizer = build_optimizer(filters, tiny(optimizer="theirs.Plain"))
    assert [p.shape for p in optimizer.theirs.param_groups[0]["params"]] == [(3, 4, 5)]


def test_the_schedule_reaches_groups_of_its_own_making(fit):
    runs = [fit(optimizer=f"theirs.{x}", adamw_learning_rate=0.3) for x in ("Regrouping", "Plain")]
    assert_same_weights(*runs, atol=1e-6)


def test_the_settings_reach_it(tiny):
    values = dict(learning_rate=0.2, adamw_learning_rate=0.3, momentum=0.4, weight_decay=0.5)
    values |= dict(beta1=0.6, beta2=0.7)
    _, optimizer = built(tiny(optimizer="theirs.Plain", optimizer_args={"cautious": 1}, **values))
    groups = optimizer.theirs.param_groups
    assert {(g["lr"], g["weight_decay"]) for g in groups} == {(0.2, 0.5), (0.3, 0.5), (0.3, 0)}
    assert {(g["momentum"], g["betas"], g["cautious"]) for g in groups} == {(0.4, (0.6, 0.7), 1)}


@pytest.mark.parametrize(
    "name, args, message",
    [
        ("no_such.Class", {}, "No module named 'no_such'.*installed"),
        ("theirs.function", {}, "is no subclass of torch.optim.Optimizer"),
        ("theirs.Needy", {}, "missing 1 required.*'steps'"),
        ("theirs.Normalized", {}, "add --optimizer_args.all_parameters=false"),
        ("theirs.Objects", {}, "cannot save .*helper"),
        ("prodigyopt.Prodigy", {"d0": -1}, "Invalid d0"),
    ],
)
def test_what_cannot_train_is_explained_by_the_first_step(tiny, name, args, message):
    with pytest.raises(UserError, match=message):
        train.train(tiny(optimizer=name, optimizer_args=args))


def test_ranks_draw_the_same_random_numbers_in_a_step(tiny, monkeypatch):
    monkeypatch.setattr("nanokimi.plugins.adapter.under_torchrun", lambda: True)
    drawn = []
    for rank in range(2):
        _, optimizer = built(tiny(optimizer="theirs.Plain"))
        optimizer.theirs.register_step_pre_hook(lambda *_: drawn.append(torch.rand(()).item()))
        for _ in range(2):
            torch.manual_seed(rank)  # as for dropout
            optimizer.step()
    assert drawn[:2] == drawn[2:] and drawn[0] != drawn[1]


@pytest.mark.parametrize(
    "name, changes",
    [
        ("theirs.Unruly", {"master_weights": True}),
        ("theirs.TheirMuon", {"dtype": "float16", "max_iters": 4}),
        ("schedulefree.AdamWScheduleFree", {"qk_clip": 0.1}),
        ("prodigyopt.Prodigy", {"learning_rate": 1, "adamw_learning_rate": 0.03}),
    ],
)
def test_resuming_is_exact(tiny, name, changes):
    assert_resumes_exactly(tiny(optimizer=name, eval_interval=2, **changes))


@pytest.mark.parametrize(
    "cls, lr", [(schedulefree.AdamWScheduleFree, 0.01), (prodigyopt.Prodigy, 1)]
)
def test_a_library_does_what_it_does_on_its_own(tiny, cls, lr):
    name = f"{cls.__module__}.{cls.__name__}"
    model, ours = built(tiny(optimizer=name, learning_rate=lr, weight_decay=0, beta1=0.8))
    twin, start = deepcopy(model), model.head.weight.mean()
    direct = cls(twin.parameters(), lr, betas=(0.8, 0.95))
    for weights, optimizer in [(model, ours), (twin, direct)]:
        getattr(optimizer, "train", int)()
        for _ in range(20):
            sum((p - 1).square().sum() for p in weights.parameters()).backward()
            optimizer.step()
            optimizer.zero_grad()
        getattr(optimizer, "eval", int)()
    assert model.head.weight.mean() > start + 1e-3
    torch.testing.assert_close(model.state_dict(), twin.state_dict(), rtol=1e-3, atol=1e-5)


def test_a_class_that_finds_its_own_rate_gets_a_rate_of_one_for_all_groups(tiny):
    _, optimizer = built(tiny(optimizer="prodigyopt.Prodigy", adamw_learning_rate=0.3))
    assert {group["lr"] for group in optimizer.param_groups} == {1}


def test_a_runs_folder_alone_imports_nothing(fit):
    run = fit(optimizer="theirs.Plain").folder
    del sys.modules["theirs"]
    with pytest.raises(UserError, match="add --optimizer=theirs.Plain"):
        command(init_from="resume", out_dir=run)
    assert nanokimi.load(run).generate("1", 2) and "theirs" not in sys.modules


def test_the_version_follows_the_release_and_the_source(tmp_path, monkeypatch):
    monkeypatch.setattr("importlib.metadata.packages_distributions", lambda: {"theirs": ["torch"]})
    before = version_of("theirs.Plain")
    with monkeypatch.context() as patch:
        patch.setattr("importlib.metadata.version", lambda name: "the next")
        assert version_of("theirs.Plain") != before
    (tmp_path / "theirs.py").write_text(PACKAGE + "# edited\n")
    assert version_of("theirs.Plain") != before
