"""Embeddings with sparse=True, against their dense equivalents."""

import sys
from copy import deepcopy

import numpy as np
import pytest
import torch
from conftest import TINY, command, weights_of
from scale_worker import Group
from stopping import stopped_and_resumed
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
def values(text, tmp_path):
    """values(name, **changes): the flags of a tiny run of a model with two sparse tables."""
    (tmp_path / "tables.py").write_text(MODEL, encoding="utf-8")
    shared = TINY | dict(model=str(tmp_path / "tables.py"), dataset=str(text), n_experts=0)
    shared |= dict(max_iters=4, grad_clip=0.1, final_eval_tokens=256)
    return lambda name, **changes: shared | dict(out_dir=str(tmp_path / name)) | changes


def trained(values):
    train(command(**values))
    return weights_of(values["out_dir"])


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


def test_accumulation_and_dense_gradients_take_the_same_steps(values, monkeypatch, capsys):
    expected = trained(values("whole"))
    halves = trained(values("halves", batch_size=2, gradient_accumulation_steps=2))
    assert_close(halves, expected, rtol=0, atol=1e-4)
    assert "dense gradients" not in capsys.readouterr().err

    monkeypatch.setattr(nn.Module, "compile", lambda model: None)  # which takes a minute
    assert_close(trained(values("dense", compile=True)), expected, rtol=0, atol=1e-4)
    assert "dense gradients with compile" in capsys.readouterr().err


def test_half_precision_and_small_state_follow_fp32(values):
    expected = train(command(**values("fp32", log_interval=1)))
    for changes in [
        dict(dtype="float16"),  # with loss scaling
        dict(dtype="bfloat16", master_weights=True),
        dict(first_moment_dtype="bfloat16"),
    ]:
        result = train(command(**values("half", overwrite=True, **changes)))
        assert result["val_loss"] == pytest.approx(expected["val_loss"], abs=0.02), changes
        assert result["grad_norm"] == pytest.approx(expected["grad_norm"], rel=0.1), changes


@pytest.mark.parametrize("optimizer", ["muon", "sgd", "normuon", "torch.optim.RMSprop"])
def test_tables_have_their_own_rule_beside_any_optimizer_and_resume(values, optimizer, capsys):
    shared = dict(optimizer=optimizer, sparse_learning_rate=0.25, learning_rate=0.001)
    start = trained(values("start", **shared, max_iters=0))
    after = trained(values("one", **shared, max_iters=1, quiet=False))
    assert "row-wise Adagrad on" in " ".join(capsys.readouterr().out.split())
    for name in ("embed.weight", "bag.weight"):
        moves = (after[name] - start[name]).square().mean(1).sqrt()
        moved = moves[moves > 0]  # Adagrad's first step is as long as its rate, with no warm-up
        assert len(moved) > 5
        assert_close(moved, torch.full_like(moved, 0.25), rtol=1e-3, atol=0)

    broken = command(**values("broken", **shared))
    stopped_and_resumed(broken, after=2)
    assert_close(weights_of(broken.out_dir), trained(values("whole", **shared)), rtol=0, atol=0)


def test_the_rate_gets_a_note_without_a_table(tiny, capsys):
    train(tiny(sparse_learning_rate=0.5, max_iters=0, quiet=False))
    assert "sparse_learning_rate (with no sparse embedding)" in capsys.readouterr().err


@pytest.mark.skipif(sys.platform != "linux", reason="uses Linux's loopback device")
def test_ranks_take_the_steps_of_one_process_or_refuse_to_shard(values, tmp_path):
    expected = trained(values("alone"))
    ranks = Group(2, tmp_path)
    try:
        for stage in (0, 1):
            weights, _ = ranks(trained_as_lists, values(f"stage{stage}", zero_stage=stage))
            weights = {name: torch.tensor(value) for name, value in weights.items()}
            assert_close(weights, expected, rtol=0, atol=2e-4)
        for error in ranks(trained_as_lists, values("sharded", zero_stage=2)):
            assert isinstance(error, UserError) and "use zero_stage=0 or 1" in str(error)
        assert not (tmp_path / "sharded").exists()
    finally:
        ranks.close()


def trained_as_lists(values):
    return {name: weight.tolist() for name, weight in trained(values).items()}
