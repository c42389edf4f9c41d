"""Several ranks make the steps of one process. NANOKIMI_FULL=1 runs the whole matrix."""

import os
import re
import shutil
from itertools import product
from pathlib import Path

import pytest
import scale_edits as edits
import torch
from conftest import ROOT, assert_same_weights, configured, lines_of, weights_of, world_of
from scale_worker import (
    compiled,
    each_its_own,
    example,
    failing_on_one_rank,
    observed,
    overflowing,
    stopped,
    users_model,
    with_a_full_disk,
)

import sample
from nanokimi.errors import Diverged, Interrupted, UserError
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
    return pytest.mark.parametrize(
        names.split(), cases, ids=lambda x: getattr(x, "__name__", str(x))
    )


@pytest.fixture
def hard(tiny, monkeypatch):
    return lambda name, **changes: tiny(name, **HARD | changes)


def assert_same(cfg, reference, atol=1e-4):
    assert_same_weights(cfg, reference, atol=atol)
    for a, b in zip(lines_of(cfg), lines_of(reference), strict=True):
        for key in b.keys() - {"train_seconds", "optimizer_bytes"}:
            torch.testing.assert_close(a[key], b[key], rtol=atol, atol=atol, msg=f"{key}: {a} {b}")


@matrix(
    "size stage optimizer", (2, 3), STAGES, ("muon", "adamw"),
    quick=[(3, 0, "muon"), (3, 1, "muon"), (2, 2, "muon"), (3, 3, "muon"), (3, 2, "adamw")],
)  # fmt: skip
def test_a_stage_matches_one_process(hard, ranks, size, stage, optimizer):
    alone = hard("alone", optimizer=optimizer)
    shared = hard("shared", optimizer=optimizer, zero_stage=stage)
    one, many = observed(alone), ranks[size](observed, shared)
    assert_same(shared, alone)
    for line in lines_of(alone):  # the case is as hard as it claims
        assert line["max_logit"] > alone.qk_clip * (line["step"] == 1)
        assert line["expert_load"][0][0] == 0
    assert lines_of(alone)[0]["grad_norm"] > alone.grad_clip

    def total(key):
        return sum(rank[key] for rank in many) / one[key]

    for key, since in dict(state=1, gradients=2, weights=2).items():
        assert total(key) == (1 if stage >= since else size)
    if optimizer == "muon" and stage < 2:
        assert total("matrices") == (1 if stage else size)
    elif optimizer == "muon":  # a rank that would wait for the others runs on zeros
        assert max(rank["matrices"] for rank in many) < 0.6 * one["matrices"]
    if stage < 2:
        assert len({rank["checksum"] for rank in many}) == 1
    model = sample.load(shared.out_dir)[0]
    torch.testing.assert_close(model.state_dict(), weights_of(alone), rtol=0, atol=1e-4)


@matrix("size stage", (2, 3), STAGES, quick=[(3, 1), (3, 3)])
def test_a_rank_may_run_out_of_sequences_and_of_rows(hard, ranks, size, stage):
    # With 2 experts, the third rank has no expert and no row of the router.
    odd = dict(batch_size=1, gradient_accumulation_steps=size + 1, n_experts=2, eval_tokens=16)
    odd |= dict(experts_per_token=1, max_iters=3, activation_checkpointing=True, block_size=64)
    alone, shared = hard("alone", **odd), hard("shared", **odd, zero_stage=stage)
    observed(alone), ranks[size](observed, shared)
    assert_same(shared, alone)


@matrix("size stage", (2, 3), (1, 2, 3), quick=[(3, 1), (3, 3)])
def test_a_rank_holds_its_share_of_the_state(hard, ranks, size, stage):
    sizes = dict(n_embd=48, n_experts=6, n_layer=3, max_iters=1, master_weights=True)
    one = observed(hard("alone", **sizes))
    for rank in ranks[size](observed, hard("shared", **sizes, zero_stage=stage)):
        assert rank["state"] == pytest.approx(one["state"] / size, rel=0.15)
        masters = rank["masters" if stage == 1 else "weights"]
        assert masters == pytest.approx(one["masters"] / size, rel=0.15)


def test_experts_do_not_travel_to_be_orthogonalised(hard, ranks):
    shared = dict(zero_stage=3, max_iters=1)
    few, many = (ranks[2](observed, hard(f"{n}", n_experts=n, **shared))[0] for n in (4, 10))
    only_the_routers_rows = (
        4 * (10 - 4) * 16
    )  # weights and gradients there, weights and momenta back
    assert many["sent"] - few["sent"] == only_the_routers_rows


@matrix(
    "saved size stage", STAGES, (1, 2), (0, 1, 3),
    quick=[(3, 2, 1), (1, 2, 3), (2, 1, 3)],
)  # fmt: skip
def test_three_ranks_resume_on_fewer_at_any_stage(hard, ranks, saved, size, stage):
    alone, moved = hard("alone"), hard("moved", zero_stage=saved)
    observed(alone)
    for stop in ranks[3](stopped, moved, 2, 1):
        assert isinstance(stop, Interrupted) and "saved step 2" in str(stop)
        assert "torchrun --nproc_per_node=3 " in str(stop)
    ranks[size](observed, moved.replace(init_from="resume", zero_stage=stage))
    assert_same(moved, alone)


@matrix("size stage", (3,), STAGES, quick=[(3, 2)])
def test_one_process_resumes_on_several(hard, ranks, size, stage):
    alone, moved = hard("alone"), hard("moved")
    observed(alone)
    with pytest.raises(Interrupted):
        stopped(moved, 2, 0)
    ranks[size](observed, moved.replace(init_from="resume", zero_stage=stage))
    assert_same(moved, alone)


@matrix("size stage", (2, 3), STAGES, quick=[(3, 1), (2, 3)])
def test_little_memory_resumes_bit_for_bit_and_stays_near_fp32(hard, ranks, size, stage):
    plain = hard("plain", dropout=0.0)
    straight, broken = (hard(name, **SMALL, zero_stage=stage) for name in ("straight", "broken"))
    one, many = observed(plain), ranks[size](observed, straight)
    assert many[0]["val_loss"] == pytest.approx(one["val_loss"], abs=0.01)
    assert stage > 1 or len({rank["checksum"] for rank in many}) == 1
    ranks[size](stopped, broken, 2, 0)
    ranks[size](observed, broken.replace(init_from="resume"))
    assert_same(broken, straight, atol=0)
    further = dict(init_from="resume", max_iters=6)
    one, moved = observed(plain.replace(**further)), observed(broken.replace(**further))
    assert moved["val_loss"] == pytest.approx(one["val_loss"], abs=0.01)


@matrix("size stage", (2, 3), STAGES, quick=[(2, 1), (3, 3)])
def test_master_weights_are_clipped_in_full_precision(hard, ranks, size, stage):
    still = dict(learning_rate=0, max_iters=1, master_weights=True)
    start, plain = hard("start", max_iters=0), hard("plain", **still | dict(master_weights=False))
    shared = hard("shared", **still, zero_stage=stage)
    observed(start), observed(plain), ranks[size](observed, shared)
    name = "blocks.1.attn.q_up.weight"
    ours, expected = (weights_of(cfg)[name] / weights_of(start)[name] for cfg in (shared, plain))
    assert expected.max() < 0.99
    torch.testing.assert_close(ours, expected, rtol=0.02, atol=0)
    assert ours.std(1).max() < 1e-6  # a row has one factor: nothing went through bf16


@matrix("size stage dtype", (2,), STAGES, ("float16", "bfloat16"), quick=[(2, 3, "float16")])
def test_half_precision_runs_as_on_one_process(hard, ranks, size, stage, dtype):
    half = dict(dtype=dtype, master_weights=dtype == "bfloat16", zero_stage=stage, max_iters=2)
    alone, shared = hard("alone", **half), hard("shared", **half)
    one, many = observed(alone), ranks[size](observed, shared)
    for key in ("val_loss", "grad_norm"):
        assert many[0][key] == pytest.approx(one[key], rel=0.01)


@matrix("stage", STAGES, quick=[])
def test_one_ranks_overflow_skips_the_step_on_all(hard, ranks, stage):
    half = dict(dtype="float16", zero_stage=stage, max_iters=3)
    alone, shared = hard("alone", **half), hard("shared", **half)
    one, many = overflowing(alone, 2), ranks[3](overflowing, shared, 2)
    assert lines_of(shared)[1]["grad_norm"] is None
    assert many[0]["val_loss"] == pytest.approx(one["val_loss"], abs=0.001)
    assert checkpoint.find(shared.out_dir).meta["scaler"]["scale"] == 2**15


@matrix(
    "optimizer stage",
    ("rmsprop", "adagrad", "sgd", "adam", "adamax", "nadam", "radam", "adadelta"), (1, 3),
    quick=[("adagrad", 3)],
)  # fmt: skip
def test_torchs_optimizers_are_sharded_and_resume(hard, ranks, optimizer, stage):
    chosen = dict(optimizer=optimizer, learning_rate=0.003, zero_stage=stage)
    alone, moved = hard("alone", **chosen), hard("moved", **chosen)
    observed(alone), ranks[3](stopped, moved, 2, 0)
    ranks[2](observed, moved.replace(init_from="resume"))
    assert_same(moved, alone)


@matrix(
    "size stage extra", (2,), (1, 3), ("compile", "activation_checkpointing", "master_weights"),
    quick=[],
)  # fmt: skip
def test_compiling_changes_nothing(hard, ranks, size, stage, extra):
    chosen = {extra: extra != "compile", "zero_stage": stage, "max_iters": 2, "batch_size": 4}
    eager, traced = hard("eager", **chosen), hard("traced", **chosen)
    ranks[size](observed, eager), ranks[size](compiled, traced)
    assert_same(traced, eager, atol=0.01 if extra == "master_weights" else 1e-4)


@matrix("optimizer", ("normuon", "cautious_muon", "soap", "lion"), quick=[])
def test_the_shipped_plug_ins_run_at_stage_1(hard, ranks, optimizer):
    chosen = dict(optimizer=optimizer, zero_stage=1, learning_rate=0.003)
    alone, straight, moved = (hard(name, **chosen) for name in ("alone", "straight", "moved"))
    one, many = observed(alone), ranks[2](observed, straight)
    # A sign or an eigenvector can turn on the last bit of a gradient.
    assert many[0]["val_loss"] == pytest.approx(one["val_loss"], abs=0.01)
    ranks[2](stopped, moved, 2, 0), ranks[2](observed, moved.replace(init_from="resume"))
    assert_same(moved, straight, atol=0)


# The losses of steps 4 to 6 and the validation loss, when commit bfb6d58 resumed each of its own
# runs on one process in fp32. The runs are never regenerated.
RELEASED_RUNS = {
    "fp8": [2.397573, 2.270063, 2.167225, 2.107587],
    "2_ranks_stage_1_masters": [2.397188, 2.270854, 2.167675, 2.107492],
    "3_ranks_stage_3_fp8": [2.397048, 2.271500, 2.168401, 2.107747],
}


@pytest.mark.parametrize("size", [1, 2])
@pytest.mark.parametrize("name", RELEASED_RUNS)
def test_a_released_run_resumes(hard, ranks, text, tmp_path, name, size):
    run = shutil.copytree(ROOT / "tests" / "format1_scale" / name, tmp_path / "run")
    changes = dict(init_from="resume", out_dir=str(run), dataset=str(text), master_weights=False)
    changes |= dict(first_moment_dtype="float32", second_moment_dtype="float32")
    cfg = configured(**checkpoint.find(run).settings | changes)
    result = ranks[size](train, cfg)[0]
    losses = [line["loss"] for line in lines_of(cfg)[3:]]
    assert [*losses, result["val_loss"]] == pytest.approx(RELEASED_RUNS[name], abs=1e-4)


def assert_close(ours, expected, atol=1e-4):
    torch.testing.assert_close(*map(as_tensors, (ours, expected)), rtol=0, atol=atol)


def as_tensors(results):
    return {name: torch.tensor(value) for name, value in results.items()}


def distance(ours, theirs):
    return max((x - as_tensors(theirs)[name]).abs().max() for name, x in as_tensors(ours).items())


@pytest.fixture
def bare(tiny):
    """Settings for scale_edits.plain_loop, whose 5 rows leave one of 2 ranks an idle pass."""
    return lambda **changes: tiny(**dict(block_size=8, batch_size=1, qk_clip=0.1) | changes)


STAGE_EDITS = [
    edits.NormalisedDirection,
    edits.CentredOrthogonalize,
    edits.CautiousUpdate,
    edits.NormalisedUpdate,
]


@matrix(
    "muon size stage", STAGE_EDITS, (2, 3), (1, 2, 3),
    quick=[(muon, 2, 3) for muon in STAGE_EDITS] + [(edits.NormalisedUpdate, 3, 2)],
)  # fmt: skip
def test_an_edit_to_muon_holds_on_shards(bare, ranks, muon, size, stage):
    cfg = bare(zero_stage=stage, batch_size=3)
    expected = edits.plain_loop(cfg, edits.k2, muon)
    assert distance(expected, edits.plain_loop(cfg)) > 0.003  # the edit matters
    assert_close(ranks[size](edits.plain_loop, cfg, edits.k2, muon)[0], expected)


@matrix("muon size", STAGE_EDITS, (1, 2), quick=[(edits.NormalisedDirection, 2)])
def test_an_edit_to_muon_holds_with_small_moments(bare, ranks, muon, size):
    cfg = bare(zero_stage=2, batch_size=5)
    expected = edits.plain_loop(cfg, edits.Bare, muon)
    small = cfg.replace(first_moment_dtype="bfloat16")
    error = distance(ranks[size](edits.plain_loop, small, edits.Bare, muon)[0], expected)
    assert 1e-6 < error < distance(edits.plain_loop(cfg, edits.Bare), expected) / 3


@matrix(
    "model stage", (edits.Bare, edits.Sparse, edits.own_clip), STAGES,
    quick=[(edits.Bare, 3), (edits.Sparse, 1), (edits.Sparse, 3), (edits.own_clip, 2)],
)  # fmt: skip
def test_someone_elses_model_matches_one_process(bare, ranks, model, stage):
    cfg = bare(zero_stage=stage, activation_checkpointing=model is edits.Sparse and stage % 2 == 1)
    expected = edits.plain_loop(cfg, model)
    for result in ranks[2](edits.plain_loop, cfg, model):
        assert_close(result, expected)


@matrix("size stage", (1, 2), (1, 3), quick=[(1, 1), (2, 1)])
def test_a_models_own_clipping_reaches_the_masters(bare, ranks, size, stage):
    cfg = bare(learning_rate=0, qk_clip=1000, batch_size=5, master_weights=True, zero_stage=stage)
    name = "blocks.0.attn.kv_down.weight"
    start = torch.tensor(edits.plain_loop(cfg)[name])
    shrunk = torch.tensor(ranks[size](edits.plain_loop, cfg, edits.own_clip)[0][name])
    torch.testing.assert_close(shrunk, 0.999**3 * start)  # steps that bf16 would round away


@matrix("size stage dtype", (1, 2), (1, 3), ("float32", "bfloat16"), quick=[(1, 1, "bfloat16")])
def test_someone_elses_model_runs_with_masters(bare, ranks, size, stage, dtype):
    expected = edits.plain_loop(bare(), edits.Sparse)
    cfg = bare(master_weights=True, zero_stage=stage, dtype=dtype)
    result = ranks[size](edits.plain_loop, cfg, edits.Sparse)[0]
    assert result["grad_norm"] == pytest.approx(expected["grad_norm"], rel=0.05)


def test_what_a_model_cannot_do_is_refused_by_name(bare, ranks):
    with pytest.raises(UserError, match="activation_checkpointing .* no `blocks`"):
        edits.plain_loop(bare(activation_checkpointing=True), edits.Bare)
    with pytest.raises(UserError, match="after_step changes hidden.weight"):
        edits.plain_loop(bare(master_weights=True), edits.Shrinking)
    for error in ranks[2](edits.plain_loop, bare(zero_stage=2), edits.Shrinking):
        assert isinstance(error, UserError) and "after_step needs whole weights" in str(error)


def test_a_bug_on_one_rank_reaches_the_others(bare, ranks):
    told, own = ranks[2](failing_on_one_rank, bare())
    assert own.startswith("KeyError")
    assert "rank 1 failed" in told and "a bug" in told


@pytest.mark.parametrize(
    "name, value, words",
    [
        ("MASTER_PORT", None, "not MASTER_PORT"),
        ("WORLD_SIZE", "two", "WORLD_SIZE must be a whole number"),
        ("RANK", "1", "RANK must be below WORLD_SIZE"),
    ],
)
def test_half_a_torchrun_environment_is_named(bare, monkeypatch, name, value, words):
    job = dict(RANK="0", WORLD_SIZE="1", MASTER_ADDR="127.0.0.1", MASTER_PORT="0") | {name: value}
    monkeypatch.setattr(os, "environ", {key: text for key, text in job.items() if text})
    with pytest.raises(UserError, match=words):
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
    (path := tmp_path / "plugin.py").write_text(PLUGIN)
    alone, moved = (hard(name, optimizer=str(path), zero_stage=1) for name in ("alone", "moved"))
    observed(alone), ranks[3](stopped, moved, 2, 0)
    for error in ranks[2](observed, moved.replace(init_from="resume", zero_stage=2)):
        assert isinstance(error, UserError) and "cannot run with zero_st" in str(error)
    ranks[2](observed, moved.replace(init_from="resume"))
    assert_same(moved, alone)
    masters = ranks[2](
        observed, hard("masters", optimizer=str(path), zero_stage=1, master_weights=True)
    )
    assert masters[0]["val_loss"] == pytest.approx(lines_of(alone)[-1]["val_loss"], abs=0.01)
    with pytest.raises(UserError, match="first_moment_dtype=float8 needs optimizer=muon or adamw"):
        observed(hard("small", optimizer=str(path), first_moment_dtype="float8"))


def test_a_missing_or_damaged_file_is_named_on_every_rank(hard, ranks):
    cfg = hard("run", zero_stage=3, max_iters=1)
    ranks[3](observed, cfg)
    for name in ("model.safetensors", "optimizer.safetensors"):
        path = checkpoint.find(cfg.out_dir).path / name
        whole = path.read_bytes()
        for damaged in [whole[:-1] + bytes([whole[-1] ^ 1]), whole[:20], None]:
            path.unlink() if damaged is None else path.write_bytes(damaged)
            for error in ranks[2](observed, cfg.replace(init_from="resume", max_iters=2)):
                assert isinstance(error, UserError) and name in str(error)
            if name.startswith("model"):
                with pytest.raises(UserError, match=name):
                    sample.load(cfg.out_dir)
        path.write_bytes(whole)


def test_a_full_disk_stops_all_ranks_and_leaves_a_whole_checkpoint(hard, ranks):
    alone, starved = hard("alone"), hard("starved", zero_stage=1, checkpoint_interval=1)
    for error in ranks[3](with_a_full_disk, starved):
        assert isinstance(error, UserError) and "No space left" in str(error)
    assert os.listdir(Path(starved.out_dir, "checkpoints")) == ["step-000001"]
    observed(alone), ranks[2](observed, starved.replace(init_from="resume"))
    assert_same(starved, alone)


@matrix("size stage", (2,), STAGES, quick=[(2, 3)])
def test_divergence_stops_every_rank(hard, ranks, size, stage):
    for error in ranks[size](observed, hard("run", learning_rate=1e12, zero_stage=stage)):
        assert isinstance(error, Diverged)


def test_ranks_that_differ_are_refused(hard, ranks, text):
    (other := text.with_name("other.txt")).write_text(text.read_text()[::-1])
    for change, words in [(dict(seed=1), "seed"), (dict(dataset=str(other)), "their text")]:
        for error in ranks[2](each_its_own, [hard("run"), hard("run", **change)]):
            assert isinstance(error, UserError) and f"the ranks differ in {words}" in str(error)


@matrix(
    "mesh masters", [(3,), (1, 3), (3, 1)], (False, True), quick=[((3,), False), ((1, 3), True)]
)
def test_muon_runs_on_a_users_fsdp2_model(ranks, tmp_path, mesh, masters):
    for difference in ranks[3](users_model, tmp_path, mesh, masters):
        assert difference < 1e-4


def test_the_examples_in_the_docs_learn(ranks):
    text = (ROOT / "docs" / "scaling.md").read_text(encoding="utf-8")
    sharded, masters = re.findall("```python\n(.*?)```", text, re.DOTALL)
    for losses in [*ranks[2](example, sharded), example(masters)]:
        assert losses[-1] < losses[0] / 2
