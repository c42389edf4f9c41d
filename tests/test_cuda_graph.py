"""--cuda_graph, with a stand-in for CUDA, and the clock that leaves compiling out."""

import random

import cuda_stand_in
import pytest
import torch
from conftest import assert_same_run, build_model, k2, lines_of, optimizer_py, world_of

from nanokimi import scale
from nanokimi.errors import UserError
from nanokimi.scale import graphs
from nanokimi.settings.checks import with_widths
from train import train

HARD = dict(max_iters=4, dropout=0.1, qk_clip=0.5, eval_interval=2, log_interval=1)
HARD |= dict(gradient_accumulation_steps=2, short_context_fraction=0.5)


@pytest.fixture
def cuda(monkeypatch):
    return cuda_stand_in.install(monkeypatch)


def with_and_without(tiny, **settings):
    eager, graphed = tiny("eager", **settings), tiny("graphed", cuda_graph=True, **settings)
    train(eager)
    train(graphed)
    assert_same_run(graphed, eager)


@pytest.mark.parametrize("more", [dict(dtype="float16"), dict(model="k3", master_weights=True)])
def test_replays_make_the_eager_run(tiny, cuda, more):
    with_and_without(tiny, **HARD, **more)
    # Forward and backward at each context: the trial, and two steps of two micro-batches.
    assert [graph.replays for graph in cuda.graphs] == [5] * 4
    assert cuda.modes == ["error", 0] * 2


def test_a_smaller_micro_batch_is_captured_between_two_others(tiny, cuda, monkeypatch):
    monkeypatch.setattr(scale.World, "micro_batch_size", lambda self, rows: 3)
    with_and_without(tiny, max_iters=2, dropout=0.1)
    assert [graph.replays for graph in cuda.graphs] == [3] * 4


def counts_its_calls(self, x):
    if self.training:
        self.calls = getattr(self, "calls", 0) + 1
    return x * (1 + getattr(self, "calls", 0))


@pytest.mark.parametrize(
    "forward, reason",
    [
        (lambda _, x: x * x.isfinite().all().item(), "not permitted when stream is capturing"),
        (lambda _, x: x * (1 + x[0, 0].tolist()[0]), "a replay differs"),  # it keeps the old list
        (lambda _, x: x + 0 * random.random(), "random numbers on the host"),
        (counts_its_calls, "adds an attribute"),
    ],
)
def test_a_model_that_no_graph_repeats_trains_eagerly(
    tiny, cuda, capsys, monkeypatch, forward, reason
):
    monkeypatch.setattr(k2.RMSNorm, "forward", forward)
    with_and_without(tiny, max_iters=2, dropout=0.1, short_context_fraction=0.5)
    assert capsys.readouterr().err.count(reason) == 1
    assert cuda.generator.graphsafe_set_state.called == (reason != "a replay differs")


def test_a_weight_that_moves_to_new_memory_ends_the_replays(tiny, cuda, capsys, monkeypatch):
    def out_of_place(self, group, params, updates, shape):
        for p, update in zip(params, updates):
            p.data = p.data - group["lr"] * update

    monkeypatch.setattr(optimizer_py.Muon, "apply_update", out_of_place)
    with_and_without(tiny, max_iters=3)
    assert capsys.readouterr().err.count("is given a new value") == 1


def test_sparse_gradients_are_left_to_eager_passes(tiny, cuda, capsys):
    with_and_without(tiny, model="speedrun", ngram_rows=64, max_iters=2)
    assert "without cuda_graph: sparse gradients" in capsys.readouterr().err


def test_an_edited_loop_keeps_its_gradients_and_is_stopped_where_a_replay_is_wrong(tiny, cuda):
    world = world_of(with_widths(tiny()))
    model, x = world.place(build_model(tiny(), 9)), torch.randint(9, (2, 8))
    graphs.Graphs(world).capture(x, x)
    kept = []
    for y in (x, x.roll(1)):
        model.zero_grad()
        model(x, y)[1].backward()
        kept.append(model.head.weight.grad)
    assert not torch.equal(*kept)

    with pytest.raises(UserError, match="not from its logits"):
        model(x, x)[0].sum().backward()
    with pytest.raises(UserError, match="one backward pass after each forward pass"):
        (model(x, x)[1] + model(x, x)[1]).backward()


def test_one_line_says_where_it_has_no_effect(tiny, capsys):
    train(tiny(cuda_graph=True, max_iters=1))
    (line,) = capsys.readouterr().err.splitlines()
    assert "cuda_graph has no effect" in line
    world = world_of(tiny(cuda_graph=True, activation_checkpointing=True))
    world.device = torch.device("cuda")
    assert not graphs.if_asked_for(world) and "activation_check" in capsys.readouterr().err


def test_a_step_that_compiles_counts_as_the_median_one(tiny, clock, monkeypatch, capsys):
    """On a pretend clock, a pass costs 1, and the first of each shape 1000."""
    compiled, real_forward = set(), k2.Kimi.forward

    def forward(self, idx, *args):
        if self.training and torch.is_grad_enabled():
            clock.now += 1 if idx.shape in compiled else 1000
            compiled.add(idx.shape)
        return real_forward(self, idx, *args)

    monkeypatch.setattr(k2.Kimi, "forward", forward)
    monkeypatch.setattr(k2.Kimi, "compile", lambda self: None)
    cfg = tiny(max_iters=17, short_context_fraction=0.8, eval_interval=1, compile=True, quiet=False)
    assert train(cfg)["train_seconds"] == 17 and clock.now == 2015
    seconds = [line["train_seconds"] for line in lines_of(cfg)]
    assert seconds == sorted(seconds) and seconds[11] == 12
    assert capsys.readouterr().err.count("compiling") == 1
