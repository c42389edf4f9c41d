"""Optimizers with train() and eval(): which weights are evaluated, saved and resumed."""

from collections import deque

import numpy as np
import pytest
import torch
from conftest import (
    assert_resumes_exactly,
    assert_same_weights,
    each_step,
    lines_of,
    weights_of,
    write,
)

import train
from nanokimi import packing

# It trains as SGD does, and evaluates the running mean of the weights. Its switch of modes
# rounds the weights and the state alike.
AVERAGING = """import torch
all_parameters = True
class Averaging(torch.optim.SGD):
    training = False
    def step(self):
        assert self.training
        super().step()
        for group in self.param_groups:
            for p in group["params"]:
                state = self.state[p]
                state["n"] = state.get("n", 0) + 1
                state["sum"] = state.get("sum", 0) + p.detach()
    def eval(self):
        self.training = False
        for p, state in self.state.items():
            state["gap"] = p.detach() - state["sum"] / state["n"]
            state["sum"].mul_(3)
            p.data = p.data - state["gap"]
    def train(self):
        self.training = True
        for p, state in self.state.items():
            p.data = p.data + state.pop("gap")
            state["sum"] = state["sum"] / 3
def create(params, lr, weight_decay):
    return Averaging(params, lr)
"""


@pytest.fixture
def averaging(tmp_path):
    return dict(optimizer=write(tmp_path / "averaging.py", AVERAGING), learning_rate=0.5)


def test_the_eval_weights_are_validated_and_saved(tiny, averaging):
    heads = []
    flat = dict(decay_fraction=0, **averaging)  # so that a longer run begins as a shorter one
    with each_step(lambda run, _: heads.append(run.model.head.weight.detach().clone())):
        last = train.train(short := tiny("short", max_iters=3, **flat))
    torch.testing.assert_close(weights_of(short)["head.weight"], torch.stack(heads).mean(0))
    train.train(long := tiny("long", max_iters=4, eval_interval=3, **flat))
    assert lines_of(long)[1]["val_loss"] == last["val_loss"]


def test_the_eval_weights_reach_the_model_from_their_masters(tiny, averaging):
    in_fp32 = train.train(tiny("fp32", **averaging))
    with_masters = train.train(tiny(master_weights=True, **averaging))
    assert with_masters["val_loss"] == pytest.approx(in_fp32["val_loss"], abs=0.01)


@pytest.mark.parametrize("masters", [False, True])
def test_evaluating_saving_and_resuming_change_nothing(tiny, averaging, masters):
    same = dict(master_weights=masters, qk_clip=0.1, **averaging)
    expected = train.train(seldom := tiny("seldom", **same))
    often = tiny(eval_interval=1, log_interval=1, checkpoint_interval=1, **same)
    assert assert_resumes_exactly(often)["val_loss"] == expected["val_loss"]
    assert_same_weights(often, seldom)


def test_a_failed_last_evaluation_is_repeated_on_the_eval_weights(tiny, averaging, monkeypatch):
    expected = train.train(tiny("whole", **averaging))
    with monkeypatch.context() as patch, pytest.raises(ZeroDivisionError):
        patch.setattr(train, "evaluate", lambda *_, **__: 1 / 0)
        train.train(tiny(**averaging))
    assert train.train(tiny(init_from="resume", **averaging))["val_loss"] == expected["val_loss"]


def test_packing_keeps_containers_and_a_tensors_layout():
    state = {"seen": {1, 2}, "last": deque([0.5], 3), "n": np.int64(4), "Q": torch.rand(2, 3).T}
    tensors = {}
    packed = packing.pack(state, "", tensors)
    found = packing.unpack(packed, lambda key: tensors[key].contiguous())
    assert found["Q"].stride() == (1, 3) and found.pop("Q").equal(state.pop("Q"))
    assert found == state and found["last"].maxlen == 3
