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


def trained(cfg):
    train(cfg)
    return weights_of(cfg)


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


@pytest.mark.parametrize("max_norm", [0.5, float("inf")])
def test_clipping_equals_torchs_on_dense_gradients(max_norm):
    torch.manual_seed(0)
    sparse = nn.Sequential(nn.Embedding(6, 3, sparse=True), nn.Linear(3, 2))
    dense = deepcopy(sparse)
    dense[0].sparse = False
    for model in (sparse, dense):
        for rows in ([5, 1, 5, 5], [1, 0]):
            model(torch.tensor(rows)).square().sum().backward()

    norm = clip_grad_norm_(sparse.parameters(), max_norm)
    assert_close(norm, nn.utils.clip_grad_norm_(dense.parameters(), max_norm))
    assert sparse[0].weight.grad.is_sparse
    for ours, theirs in zip(sparse.parameters(), dense.parameters()):
        assert_close(ours.grad.to_dense(), theirs.grad)


def test_accumulation_and_dense_gradients_take_the_same_steps(tables, monkeypatch, capsys):
    expected = trained(tables("whole"))
    halves = trained(tables("halves", batch_size=2, gradient_accumulation_steps=2))
    assert_close(halves, expected, rtol=0, atol=1e-4)
    assert "dense gradients" not in capsys.readouterr().err

    monkeypatch.setattr(nn.Module, "compile", lambda model: None)  # which takes a minute
    assert_close(trained(tables("dense", compile=True)), expected, rtol=0, atol=1e-4)
    assert "dense gradients with compile" in capsys.readouterr().err


def test_half_precision_and_small_state_follow_fp32(tables):
    expected = train(tables("fp32", log_interval=1))
    for changes in [
        dict(dtype="float16"),  # with loss scaling
        dict(dtype="bfloat16", master_weights=True),
        dict(first_moment_dtype="bfloat16"),
    ]:
        result = train(tables("half", overwrite=True, **changes))
        assert result["val_loss"] == pytest.approx(expected["val_loss"], abs=0.02), changes
        assert result["grad_norm"] == pytest.approx(expected["grad_norm"], rel=0.1), changes


@pytest.mark.parametrize("optimizer", ["muon", "sgd", "normuon", "torch.optim.RMSprop"])
def test_tables_have_their_own_rule_beside_any_optimizer_and_resume(tables, optimizer, capsys):
    shared = dict(optimizer=optimizer, sparse_learning_rate=0.25, learning_rate=0.001)
    start = trained(tables("start", **shared, max_iters=0))
    after = trained(tables("one", **shared, max_iters=1, quiet=False))
    assert "row-wise Adagrad on" in " ".join(capsys.readouterr().out.split())
    for name in ("embed.weight", "bag.weight"):
        moves = (after[name] - start[name]).square().mean(1).sqrt()
        moved = moves[moves > 0]  # Adagrad's first step is as long as its rate, with no warm-up
        assert len(moved) > 5
        assert_close(moved, torch.full_like(moved, 0.25), rtol=1e-3, atol=0)

    assert_resumes_exactly(tables("whole", **shared))


def test_the_rate_gets_a_note_without_a_table(tiny, capsys):
    train(tiny(sparse_learning_rate=0.5, max_iters=0, quiet=False))
    assert "sparse_learning_rate (with no sparse embedding)" in capsys.readouterr().err


def test_ranks_take_the_steps_of_one_process_or_refuse_to_shard(tables, ranks, tmp_path):
    train(alone := tables("alone"))
    for stage in (0, 1):
        ranks[2](train, cfg := tables(f"stage{stage}", zero_stage=stage))
        assert_same_weights(cfg, alone, atol=2e-4)
    for error in ranks[2](train, tables("sharded", zero_stage=2)):
        assert isinstance(error, UserError) and "use zero_stage=0 or 1" in str(error)
    assert not (tmp_path / "sharded").exists()
