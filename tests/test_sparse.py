"""Embeddings with sparse=True, against their dense equivalents."""

from copy import deepcopy
from functools import partial

import numpy as np
import pytest
import torch
from conftest import assert_resumes_exactly, assert_same_weights, weights_of, write
from torch import nn
from torch.testing import assert_close

from nanokimi.errors import UserError
from nanokimi.scale.sparse import RowAdagrad, clip_grad_norm_
from train import train

MODEL = """
from torch import nn
from model import Kimi, ModelConfig

class Model(Kimi):
    def __init__(self, config):
        super().__init__(config)
        self.embed.sparse = True
        self.bag = nn.EmbeddingBag(config.vocab_size, config.vocab_size, sparse=True)

    def forward(self, idx, targets=None):
        logits = super().forward(idx)[0] + self.bag(idx.reshape(-1, 1)).unflatten(0, idx.shape)
        if targets is None:
            return logits, None
        return logits, nn.functional.cross_entropy(logits.mT.float(), targets, ignore_index=-1)
"""


@pytest.fixture
def tables(tiny, tmp_path):
    """Like tiny, for a model with two sparse tables."""
    model = write(tmp_path / "tables.py", MODEL)
    return partial(tiny, model=model, n_experts=0, max_iters=4, grad_clip=0.1)


@pytest.mark.parametrize("sparse", [True, False])
def test_row_adagrad_follows_its_formula_and_leaves_other_rows_alone(sparse):
    torch.manual_seed(0)
    table = nn.Embedding(6, 3, sparse=sparse)
    expected = table.weight.detach().double().numpy()
    squares = np.zeros(6)
    optimizer = RowAdagrad(table.parameters(), lr=0.3)
    for rows in ([1, 4, 1], [4, 2], [1, 1, 1, 0]):
        upstream = torch.randn(len(rows), 3)
        table(torch.tensor(rows)).backward(upstream)
        optimizer.step()
        optimizer.zero_grad()
        for row in set(rows):
            grad = upstream.numpy()[np.array(rows) == row].sum(0)
            squares[row] += np.mean(grad**2)
            expected[row] -= 0.3 * grad / np.sqrt(squares[row])
    assert_close(table.weight.detach(), torch.tensor(expected).float())


def test_clipping_equals_torchs_on_dense_gradients():
    torch.manual_seed(0)
    sparse = nn.Sequential(nn.Embedding(6, 3, sparse=True), nn.Linear(3, 2))
    dense = deepcopy(sparse)
    dense[0].sparse = False
    for model in (sparse, dense):
        for rows in ([5, 1, 5, 5], [1, 0]):
            model(torch.tensor(rows)).square().sum().backward()

    norm = clip_grad_norm_(sparse.parameters(), 0.5)
    assert_close(norm, nn.utils.clip_grad_norm_(dense.parameters(), 0.5))
    assert sparse[0].weight.grad.is_sparse
    for ours, theirs in zip(sparse.parameters(), dense.parameters()):
        assert_close(ours.grad.to_dense(), theirs.grad)


def test_accumulation_and_ranks_take_the_same_steps_and_sharding_is_refused(tables, ranks):
    train(whole := tables("whole"))
    train(halves := tables("halves", batch_size=2, gradient_accumulation_steps=2))
    assert_same_weights(halves, whole, atol=1e-4)
    ranks[2](train, dense := tables("dense", zero_stage=1))
    assert_same_weights(dense, whole, atol=2e-4)
    for error in ranks[2](train, tables("sharded", zero_stage=2)):
        assert isinstance(error, UserError) and "zero_stage=0 or 1" in str(error)


def test_half_precision_small_state_and_compiling_follow_fp32(tables, monkeypatch):
    monkeypatch.setattr(nn.Module, "compile", lambda model: None)  # which takes a minute
    expected = train(tables("fp32", log_interval=1))
    changes = dict(dtype="float16", master_weights=True, first_moment_dtype="float8", compile=True)
    for name, value in changes.items():
        result = train(tables(name, **{name: value}))
        assert result["val_loss"] == pytest.approx(expected["val_loss"], abs=0.02), name
        assert result["grad_norm"] == pytest.approx(expected["grad_norm"], rel=0.1), name


@pytest.mark.parametrize("optimizer", ["muon", "torch.optim.RMSprop"])
def test_tables_have_their_own_rule_beside_any_optimizer_and_resume(tables, optimizer):
    shared = dict(optimizer=optimizer, sparse_learning_rate=0.25, learning_rate=0.001)
    train(start := tables("start", **shared, max_iters=0))
    train(after := tables("after", **shared, max_iters=1))
    for name in ("embed.weight", "bag.weight"):
        moves = (weights_of(after)[name] - weights_of(start)[name]).square().mean(1).sqrt()
        moved = moves[moves > 0]  # Adagrad's first step is as long as its rate, with no warm-up
        assert len(moved) > 5
        assert_close(moved, torch.full_like(moved, 0.25), rtol=1e-3, atol=0)
    assert_resumes_exactly(tables("whole", **shared))
