"""Several ranks make the steps of one process. NANOKIMI_FULL=1 runs the whole matrix."""

import os
import re
import shutil
from itertools import product
from pathlib import Path

import pytest
import scale_edits as edits
import scale_worker as jobs
import torch
from conftest import ROOT, assert_same_weights, configured, lines_of, weights_of, world_of, write
from scale_worker import observed, stopped

from nanokimi import Muon, shard_muon
from nanokimi.errors import Diverged, UserError
from nanokimi.run import checkpoint
from train import train

# 7 x 2 sequences a step, and 4 experts, do not divide among 3 ranks; nor do most matrices' rows.
HARD = dict(batch_size=7, gradient_accumulation_steps=2, qk_clip=0.3, balance_rate=0.02)
HARD |= dict(max_iters=4, log_interval=1, eval_interval=2, eval_tokens=100, grad_clip=0.5)
HARD |= dict(n_layer=2, n_dense_layers=1, experts_per_token=2, learning_rate=0.02, q_rank=10)
SMALL = dict(master_weights=True, first_moment_dtype="float8", second_moment_dtype="bfloat16")
SMALL |= dict(activation_checkpointing=True)
STAGES = range(4)


def matrix(names, *axes, quick):
    """Every combination of the axes, of which CI runs only the quick ones."""
    cases = list(product(*axes)) if os.environ.get("NANOKIMI_FULL") else quick
    return pytest.mark.parametrize(names.split(), cases)


@pytest.fixture
def hard(tiny):
    return lambda name, **changes: tiny(name, **HARD | changes)


def assert_same(cfg, reference, atol=1e-4):
    assert_same_weights(cfg, reference, atol=atol)
    for a, b in zip(lines_of(cfg), lines_of(reference), strict=True):
        for key in b.keys() - {"train_seconds", "optimizer_bytes"}:
            torch.testing.assert_close(a[key], b[key], rtol=atol, atol=atol, msg=f"{key}: {a} {b}")


def assert_refused(results, words):
    for error in results:
        assert isinstance(error, UserError) and words in str(error)


def assert_close(ours, expected):
    torch.testing.assert_close(ours, expected, rtol=0, atol=1e-4)


@matrix(
    "size stage optimizer", (2, 3), STAGES, ("muon", "adamw"),
    quick=[(3, 0, "muon"), (3, 1, "muon"), (3, 3, "muon"), (2, 2, "adamw")],
)  # fmt: skip
def test_a_stage_matches_one_process(hard, ranks, size, stage, optimizer):
    alone = hard("alone", optimizer=optimizer)
    shared = hard("shared", optimizer=optimizer, zero_stage=stage)
    one, many = observed(alone), ranks[size](observed, shared)
    assert_same(shared, alone)
    first = lines_of(alone)[0]  # the case is as hard as it claims
    assert first["max_logit"] > alone.qk_clip and first["grad_norm"] > alone.grad_clip
    assert first["expert_load"][0][0] == 0

    def total(key):
        return sum(rank[key] for rank in many) / one[key]

    for key, since in dict(state=1, gradients=2, weights=2).items():
        assert total(key) == (1 if stage >= since else size)
    assert not stage or max(rank["state"] for rank in many) < 1.3 * one["state"] / size
    if optimizer == "muon" and stage < 2:
        assert total("matrices") == (1 if stage else size)
    elif optimizer == "muon":  # a rank that would wait for the others runs on zeros
        assert max(rank["matrices"] for rank in many) < 0.6 * one["matrices"]
    if stage < 2:
        assert len({rank["checksum"] for rank in many}) == 1


@matrix("size stage", (2, 3), STAGES, quick=[(3, 1), (3, 3)])
def test_a_rank_may_run_out_of_sequences_and_of_rows(hard, ranks, size, stage):
    # With 2 experts, the third rank has no expert and no row of the router.
    odd = dict(batch_size=1, gradient_accumulation_steps=size + 1, n_experts=2, eval_tokens=16)
    odd |= dict(experts_per_token=1, max_iters=3, activation_checkpointing=True, block_size=64)
    alone, shared = hard("alone", **odd), hard("shared", **odd, zero_stage=stage)
    observed(alone)
    ranks[size](observed, shared)
    assert_same(shared, alone)


def test_experts_do_not_travel_to_be_orthogonalised(hard, ranks):
    shared = dict(zero_stage=3, max_iters=1)
    few, many = (ranks[2](observed, hard(f"{n}", n_experts=n, **shared))[0] for n in (4, 10))
    # Only the router's rows: weights and gradients there, weights and momenta back.
    assert many["sent"] - few["sent"] == 4 * (10 - 4) * 16


@matrix(
    "size stage later_size later_stage optimizer", (1, 3), STAGES, (1, 2), (1, 3), ("muon",),
    quick=[(3, 3, 2, 1, "muon"), (1, 0, 2, 2, "muon"), (3, 1, 2, 3, "adagrad")],
)  # fmt: skip
def test_a_run_resumes_on_other_ranks(hard, ranks, size, stage, later_size, later_stage, optimizer):
    observed(alone := hard("alone", optimizer=optimizer))
    moved = hard("moved", optimizer=optimizer, zero_stage=stage)
    for message in ranks[size](stopped, moved):
        assert ("torchrun --nproc_per_node=3 " in message) == (size == 3)
    ranks[later_size](observed, moved.replace(init_from="resume", zero_stage=later_stage))
    assert_same(moved, alone)


@matrix("size stage", (2, 3), STAGES, quick=[(2, 1), (2, 3)])
def test_little_memory_resumes_bit_for_bit_and_stays_near_fp32(hard, ranks, size, stage):
    straight, broken = (hard(name, **SMALL, zero_stage=stage) for name in ("straight", "broken"))
    one, many = observed(hard("plain")), ranks[size](observed, straight)
    assert many[0]["val_loss"] == pytest.approx(one["val_loss"], abs=0.01)
    assert stage > 1 or len({rank["checksum"] for rank in many}) == 1
    ranks[size](stopped, broken)
    ranks[size](observed, broken.replace(init_from="resume"))
    assert_same(broken, straight, atol=0)


@matrix("size stage", (2, 3), STAGES, quick=[(2, 1), (2, 3)])
def test_master_weights_are_clipped_in_full_precision(hard, ranks, size, stage):
    still = dict(learning_rate=0, max_iters=1, master_weights=True)
    start, plain = hard("start", max_iters=0), hard("plain", **still | dict(master_weights=False))
    shared = hard("shared", **still, zero_stage=stage)
    observed(start)
    observed(plain)
    ranks[size](observed, shared)
    name = "blocks.1.attn.q_up.weight"
    ours, expected = (weights_of(cfg)[name] / weights_of(start)[name] for cfg in (shared, plain))
    assert expected.max() < 0.99
    torch.testing.assert_close(ours, expected, rtol=0.02, atol=0)
    assert ours.std(1).max() < 1e-6  # a row has one factor: nothing went through bf16


@matrix("stage", STAGES, quick=[(3,)])
def test_in_fp16_one_ranks_overflow_skips_the_step_on_all(hard, ranks, stage):
    half = dict(dtype="float16", zero_stage=stage, max_iters=3)
    alone, shared = hard("alone", **half), hard("shared", **half)
    one, many = jobs.overflowing(alone, 2), ranks[2](jobs.overflowing, shared, 2)
    assert lines_of(shared)[1]["grad_norm"] is None
    assert many[0]["val_loss"] == pytest.approx(one["val_loss"], abs=0.001)
    assert checkpoint.find(shared.out_dir).meta["scaler"]["scale"] == 2**15


@matrix("stage extra", (1, 3), ("compile", "activation_checkpointing", "master_weights"), quick=[])
def test_compiling_changes_nothing(hard, ranks, stage, extra):
    chosen = {extra: extra != "compile", "zero_stage": stage, "max_iters": 2, "batch_size": 4}
    eager, traced = hard("eager", **chosen), hard("traced", **chosen)
    ranks[2](observed, eager)
    ranks[2](jobs.compiled, traced)
    assert_same(traced, eager, atol=0.01 if extra == "master_weights" else 1e-4)


# The losses of steps 4 to 6 and the validation loss, when commit bfb6d58 resumed each of its own
# runs on one process in fp32. The runs are never regenerated.
RELEASED_RUNS = {
    "fp8": [2.397573, 2.270063, 2.167225, 2.107587],
    "2_ranks_stage_1_masters": [2.397188, 2.270854, 2.167675, 2.107492],
    "3_ranks_stage_3_fp8": [2.397048, 2.271500, 2.168401, 2.107747],
}


@matrix("name size", RELEASED_RUNS, (1, 2), quick=list(zip(RELEASED_RUNS, (2, 1, 2))))
def test_a_released_run_resumes(ranks, text, tmp_path, name, size):
    run = shutil.copytree(ROOT / "tests" / "format1_scale" / name, tmp_path / "run")
    changes = dict(init_from="resume", out_dir=str(run), dataset=str(text), master_weights=False)
    changes |= dict(first_moment_dtype="float32", second_moment_dtype="float32")
    cfg = configured(**checkpoint.find(run).settings | changes)
    result = ranks[size](train, cfg)[0]
    losses = [line["loss"] for line in lines_of(cfg)[3:]]
    assert [*losses, result["val_loss"]] == pytest.approx(RELEASED_RUNS[name], abs=1e-4)


@pytest.fixture
def bare(tiny):
    """Settings for scale_edits.plain_loop, whose 5 rows leave one of 2 ranks an idle pass."""
    return lambda **changes: tiny(**dict(block_size=8, batch_size=1, qk_clip=0.1) | changes)


@matrix("size stage", (2, 3), STAGES, quick=[(2, 3), (3, 2)])
def test_edits_to_each_stage_of_muon_hold_on_shards(bare, ranks, size, stage):
    cfg = bare(zero_stage=stage, batch_size=3)
    expected = edits.plain_loop(cfg, edits.k2, edits.EditedMuon)
    result = ranks[size](edits.plain_loop, cfg, edits.k2, edits.EditedMuon)[0]
    assert_close(result, expected)


@matrix(
    "model stage", (edits.Bare, edits.Sparse, edits.own_clip), STAGES,
    quick=[(edits.Bare, 3), (edits.Sparse, 1), (edits.Sparse, 3), (edits.own_clip, 2)],
)  # fmt: skip
def test_someone_elses_model_matches_one_process(bare, ranks, model, stage):
    cfg = bare(zero_stage=stage, activation_checkpointing=model is edits.Sparse and stage % 2 == 1)
    expected = edits.plain_loop(cfg, model)
    for result in ranks[2](edits.plain_loop, cfg, model):
        assert_close(result, expected)


@matrix("size stage", (1, 2), (1, 3), quick=[(2, 1)])
def test_a_models_own_clipping_reaches_the_masters(bare, ranks, size, stage):
    cfg = bare(learning_rate=0, qk_clip=1000, batch_size=5, master_weights=True, zero_stage=stage)
    name = "blocks.0.attn.kv_down.weight"
    start = edits.plain_loop(cfg)[name]
    shrunk = ranks[size](edits.plain_loop, cfg, edits.own_clip)[0][name]
    torch.testing.assert_close(shrunk, 0.999**3 * start)  # steps that bf16 would round away


def test_what_a_model_cannot_do_is_refused_by_name(bare, ranks):
    with pytest.raises(UserError, match="activation_checkpointing .* no `blocks`"):
        edits.plain_loop(bare(activation_checkpointing=True), edits.Bare)
    with pytest.raises(UserError, match="after_step changes hidden.weight"):
        edits.plain_loop(bare(master_weights=True), edits.Shrinking)
    assert_refused(ranks[2](edits.plain_loop, bare(zero_stage=2), edits.Shrinking), "whole weights")


def test_a_bug_on_one_rank_reaches_the_others(bare, ranks):
    told, own = ranks[2](jobs.failing_on_one_rank, bare())
    assert own.startswith("KeyError")
    assert "rank 1 failed" in told and "a bug" in told


@pytest.mark.parametrize("name, value", [("MASTER_PORT", ""), ("WORLD_SIZE", "two"), ("RANK", "1")])
def test_half_a_torchrun_environment_is_named(bare, monkeypatch, name, value):
    job = dict(RANK="0", WORLD_SIZE="1", MASTER_ADDR="127.0.0.1", MASTER_PORT="0") | {name: value}
    monkeypatch.setattr(os, "environ", {key: text for key, text in job.items() if text})
    with pytest.raises(UserError, match=f"^{name} must|not {name}"):
        world_of(bare())


PLUGIN = """
import torch

class RowNorm(torch.optim.Optimizer):
    @torch.no_grad()
    def step(self):
        self.state["pace"] *= 0.8
        for group in self.param_groups:
            for p in (p for p in group["params"] if p.grad is not None):
                mean = self.state[p].setdefault("columns", torch.zeros(p.shape[-1]))
                mean.lerp_(p.grad.flatten(0, -2).square().mean(0), 0.5)
                p.sub_(group["lr"] * self.state["pace"] * p.grad / (mean.sqrt() + 1e-3))

def create(params, lr, weight_decay):
    optimizer = RowNorm(params, {"lr": lr})
    optimizer.state["pace"] = torch.ones(1)  # state that belongs to no parameter
    return optimizer
"""


def test_a_plug_in_gets_whole_matrices_or_is_refused(hard, ranks, tmp_path):
    plugin = write(tmp_path / "plugin.py", PLUGIN)
    alone, moved = (hard(name, optimizer=plugin, zero_stage=1) for name in ("alone", "moved"))
    observed(alone)
    ranks[3](stopped, moved)
    resumed = moved.replace(init_from="resume")
    assert_refused(ranks[2](observed, resumed.replace(zero_stage=2)), "cannot run with zero_st")
    ranks[2](observed, resumed)
    assert_same(moved, alone)
    with pytest.raises(UserError, match="first_moment_dtype=float8 needs optimizer=muon or adamw"):
        observed(hard("small", optimizer=plugin, first_moment_dtype="float8"))


def test_a_full_disk_or_a_damaged_file_stops_every_rank(hard, ranks):
    starved = hard("starved", zero_stage=1, checkpoint_interval=1)
    assert_refused(ranks[2](jobs.with_a_full_disk, starved), "No space left")
    assert os.listdir(Path(starved.out_dir, "checkpoints")) == ["step-000001"]
    path = checkpoint.find(starved.out_dir).path / "optimizer.safetensors"
    whole, resumed = path.read_bytes(), starved.replace(init_from="resume")
    path.write_bytes(whole[:20])
    assert_refused(ranks[2](observed, resumed), path.name)
    path.write_bytes(whole)
    observed(alone := hard("alone"))
    ranks[2](observed, resumed)
    assert_same(starved, alone)


def test_divergence_stops_every_rank(hard, ranks):
    for error in ranks[2](observed, hard("run", learning_rate=1e12, zero_stage=3)):
        assert isinstance(error, Diverged)


def test_ranks_that_differ_are_refused(hard, ranks, text):
    other = write(text.with_name("other.txt"), text.read_text()[::-1])
    for change, words in [(dict(seed=1), "differ in seed"), (dict(dataset=other), "their text")]:
        assert_refused(ranks[2](jobs.each_its_own, [hard("run"), hard("run", **change)]), words)


@matrix(
    "mesh masters", [(3,), (1, 3), (3, 1)], (False, True), quick=[((3,), False), ((1, 3), True)]
)
def test_muon_runs_on_a_users_fsdp2_model(ranks, tmp_path, mesh, masters):
    for difference in ranks[3](jobs.users_model, tmp_path, mesh, masters):
        assert difference < 1e-4


@pytest.mark.parametrize("method", ["step", "adamw_update"])
def test_sharding_refuses_a_subclass_that_it_would_bypass(method):
    subclass = type("Muon", (Muon,), {method: lambda self: None})
    with pytest.raises(TypeError, match="keeps step"):
        shard_muon(subclass([torch.nn.Parameter(torch.ones(2, 2))]))


def test_the_examples_in_the_docs_learn(ranks):
    text = (ROOT / "docs" / "scaling.md").read_text(encoding="utf-8")
    sharded, masters = re.findall("```python\n(.*?)```", text, re.DOTALL)
    for losses in [*ranks[2](jobs.example, sharded), jobs.example(masters)]:
        assert losses[-1] < losses[0] / 2
