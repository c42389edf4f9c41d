"""--cuda_graph, with a stand-in for CUDA, and the clock that leaves compiling out."""

import random

import cuda_stand_in
import pytest
import torch
from conftest import assert_same_run, build_model, lines_of, world_of
from conftest import k2 as model
from conftest import optimizer_py as optimizer

from nanokimi import scale
from nanokimi.errors import UserError
from nanokimi.scale import graphs
from nanokimi.settings.checks import with_widths
from train import train

HARD = dict(max_iters=4, dropout=0.1, qk_clip=0.5, eval_interval=2, log_interval=1)
HARD |= dict(gradient_accumulation_steps=2, short_context_fraction=0.5)

KEEPS_THE_GRADIENT = """
import torch
class Previous(torch.optim.Optimizer):
    @torch.no_grad()
    def step(self):
        for group in self.param_groups:
            for p in group["params"]:
                p -= group["lr"] * self.state[p].get("previous", p.grad)
                self.state[p]["previous"] = p.grad
def create(params, lr, weight_decay):
    return Previous(params, dict(lr=lr))
"""


@pytest.fixture
def cuda(monkeypatch):
    return cuda_stand_in.install(monkeypatch)


def with_and_without(tiny, **settings):
    eager, graphed = tiny("eager", **settings), tiny("graphed", cuda_graph=True, **settings)
    train(eager), train(graphed)
    assert_same_run(graphed, eager)


@pytest.mark.parametrize(
    "more",
    [dict(dtype="float16"), dict(model="k3", master_weights=True), dict(optimizer="mine.py")],
    ids=str,
)
def test_replays_make_the_eager_run(tiny, cuda, capsys, tmp_path, monkeypatch, more):
    (tmp_path / "mine.py").write_text(KEEPS_THE_GRADIENT)
    monkeypatch.chdir(tmp_path)
    with_and_without(tiny, **HARD, **more)
    assert "cuda_graph" not in capsys.readouterr().err
    # Forward and backward at each context: the trial, and two steps of two micro-batches.
    assert [graph.replays for graph in cuda.graphs] == [5] * 4
    assert cuda.modes == ["error", 0] * 2


def test_a_smaller_micro_batch_is_captured_between_two_others(tiny, cuda, monkeypatch):
    monkeypatch.setattr(scale.World, "micro_batch_size", lambda self, rows: 3)
    with_and_without(tiny, max_iters=2, dropout=0.1)
    assert [graph.replays for graph in cuda.graphs] == [3] * 4


def reads_a_value(self, x):
    return x * x.isfinite().all().item()


def reads_a_list(self, x):  # which the stand-in does not notice: the replay keeps the old values
    return x * (1 + x[0, 0].tolist()[0])


def counts_its_calls(self, x):
    if self.training:
        self.calls = getattr(self, "calls", 0) + 1
    return x * (1 + getattr(self, "calls", 0))


def moves_a_tensor(self, x):
    self.weight.data = self.weight.data.clone()
    return x


def draws_on_the_host(self, x):
    return x + 0 * random.random()


@pytest.mark.parametrize(
    "forward, reason",
    [
        (reads_a_value, "not permitted when stream is capturing"),
        (reads_a_list, "a replay differs from an eager pass"),
        (counts_its_calls, "adds an attribute"),
        (moves_a_tensor, "RMSNorm.weight is given a new value"),
        (draws_on_the_host, "random numbers on the host"),
    ],
)
def test_a_model_that_no_graph_repeats_trains_eagerly(
    tiny, cuda, capsys, monkeypatch, forward, reason
):
    monkeypatch.setattr(model.RMSNorm, "forward", forward)
    with_and_without(tiny, max_iters=2, dropout=0.1, short_context_fraction=0.5)
    (line,) = [x for x in capsys.readouterr().err.splitlines() if "cuda_graph" in x]
    assert reason in line
    if forward is reads_a_value:
        cuda.generator.graphsafe_set_state.assert_called_once_with(cuda.generator.clone_state())


def test_a_weight_that_moves_to_new_memory_ends_the_replays(tiny, cuda, capsys, monkeypatch):
    def out_of_place(self, group, params, updates, shape):
        for p, update in zip(params, updates):
            p.data = p.data - group["lr"] * update

    monkeypatch.setattr(optimizer.Muon, "apply_update", out_of_place)
    with_and_without(tiny, max_iters=3)
    assert capsys.readouterr().err.count("is given a new value") == 1


def test_sparse_gradients_are_left_to_eager_passes(tiny, cuda, capsys):
    with_and_without(tiny, model="speedrun", ngram_rows=64, max_iters=2)
    assert "without cuda_graph: sparse gradients" in capsys.readouterr().err


def placed(tiny):
    world = world_of(with_widths(tiny()))
    world.place(build_model(tiny(), 9))
    return world, torch.randint(9, (2, 8))


def test_an_edited_loop_is_refused_where_a_replay_would_be_wrong(tiny, cuda):
    world, x = placed(tiny)
    graphs.Graphs(world).capture(x, x)
    logits, first = world.model(x, x)
    with pytest.raises(UserError, match="not from its logits"):
        (first + logits.square().mean()).backward()
    first = world.model(x, x)[1]
    second = world.model(x, (x + 1) % 9)[1]
    assert first != second
    with pytest.raises(UserError, match="one backward pass after each forward pass"):
        (first + second).backward()


def test_a_model_that_switches_its_mode_ends_the_replays(tiny, cuda, capsys):
    world, x = placed(tiny)
    world.model.routing = "soft"
    graphs.Graphs(world).capture(x, x)
    world.model.routing = "hard"
    world.model(x, x)
    assert "Kimi.routing is given a new value" in capsys.readouterr().err


def test_one_line_says_where_it_has_no_effect(tiny, capsys, monkeypatch):
    train(tiny(cuda_graph=True, max_iters=1))
    (line,) = capsys.readouterr().err.splitlines()
    assert "cuda_graph has no effect" in line and "cpu" in line

    world = world_of(tiny(cuda_graph=True))
    world.device = torch.device("cuda")
    for name in ("compile", "activation_checkpointing"):
        world.machine = scale.Machine(cuda_graph=True, **{name: True})
        assert not graphs.if_asked_for(world) and f"with {name}" in capsys.readouterr().err
    monkeypatch.setattr(graphs, "under_torchrun", lambda: True)
    assert not graphs.if_asked_for(world) and "torchrun" in capsys.readouterr().err


def test_a_step_that_compiles_counts_as_the_median_one(tiny, clock, monkeypatch, capsys):
    """On a pretend clock, a pass costs 1, and the first of each shape 1000."""
    compiled, real_forward = set(), model.Kimi.forward

    def forward(self, idx, *args):
        if self.training and torch.is_grad_enabled():
            clock.now += 1 if idx.shape in compiled else 1000
            compiled.add(idx.shape)
        return real_forward(self, idx, *args)

    monkeypatch.setattr(model.Kimi, "forward", forward)
    monkeypatch.setattr(model.Kimi, "compile", lambda self: None)
    cfg = tiny(max_iters=17, short_context_fraction=0.8, eval_interval=1, compile=True, quiet=False)
    assert train(cfg)["train_seconds"] == 17 and clock.now == 2015
    seconds = [line["train_seconds"] for line in lines_of(cfg)]
    assert seconds == sorted(seconds) and seconds[11] == 12
    assert capsys.readouterr().err.count("compiling") == 1
