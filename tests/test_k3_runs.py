"""K3 in the places where K2 works."""

from functools import partial

import pytest
from conftest import ROOT, assert_resumes_exactly, assert_same_weights, configured, lines_of
from k3_reference import OFF

import nanokimi
from nanokimi.errors import UserError
from nanokimi.run.resume import inherited_settings
from nanokimi.settings.training import configure
from train import Settings, train


@pytest.fixture
def k3(tiny):
    return partial(tiny, inherit=inherited_settings, model="k3", block_size=20, max_iters=4)


def test_a_run_resumes_bit_for_bit(k3):
    assert_resumes_exactly(k3(dropout=0.1, gradient_accumulation_steps=2))


def test_a_run_loads_samples_and_fine_tunes(k3, capsys):
    first = k3("first", max_iters=12, attn_res_layers=1)
    train(first)
    run = nanokimi.load(first.out_dir)
    assert run.generate("12 times", max_new_tokens=8).startswith("12 times")
    assert "disagree" not in capsys.readouterr().err

    longer = k3("second", init_from=first.out_dir, block_size=40, quantile_balancing=False)
    assert longer.attn_res_layers == 1
    assert train(longer)["val_loss"] < train(k3("scratch"))["val_loss"]

    changes = dict(delta_ratio=2, attn_gate=False, nope=False, attn_res_layers=2, situ=False)
    changes |= dict(expert_latent_fraction=0.25, per_head_muon=False)
    for name, value in changes.items():
        for folder, origin in [("first", "resume"), ("third", first.out_dir)]:
            with pytest.raises(UserError, match=f"cannot .* with {name}={value}"):
                train(k3(folder, init_from=origin, **{name: value}))


def test_half_precision_follows_fp32(k3):
    expected = train(k3("fp32"))["val_loss"]
    for changes in [dict(dtype="bfloat16"), dict(dtype="float16"), dict(master_weights=True)]:
        loss = train(k3("half", overwrite=True, **changes))["val_loss"]
        assert loss == pytest.approx(expected, abs=0.05), changes


def test_ranks_take_the_steps_of_one_process(k3, ranks):
    hard = dict(n_layer=3, attn_res_layers=1, batch_size=3, gradient_accumulation_steps=2)
    hard |= dict(qk_clip=0.3, max_iters=3, log_interval=1)
    alone = k3("alone", **hard)
    train(alone)
    assert lines_of(alone)[0]["max_logit"] > 0.3
    for stage in (1, 3):
        cfg = k3(f"stage{stage}", **hard, zero_stage=stage, activation_checkpointing=stage == 3)
        ranks[2](train, cfg)
        assert_same_weights(cfg, alone, atol=2e-4)


@pytest.mark.parametrize(
    ("changes", "message"),
    [
        (dict(delta_ratio=-1), "delta_ratio must be from 0"),
        (dict(attn_res_layers=10**30), "attn_res_layers must be from 0"),
        (dict(expert_latent_fraction=1.5), "expert_latent_fraction must be from 0"),
        (dict(experts_per_token=1), "router would never learn"),
        (dict(experts_per_token=4), "quantile_balancing=false"),
        (dict(n_embd=17), "does not split"),
        (dict(n_embd=2**20), "these sizes need"),
        (dict(head_dim=2**20), "these sizes need"),
    ],
    ids=str,
)
def test_sizes_that_do_not_fit_are_refused(k3, changes, message):
    with pytest.raises(UserError, match=message):
        train(k3("run", **changes))


def test_each_variant_of_the_ablation_turns_on_one_part():
    def parts(variant):
        cfg = configure(Settings, ["config/k3_ablation.py", str(variant)], {})
        names = cfg.values.keys() - configured().values.keys()
        return {name for name in names if getattr(cfg, name)}

    folder = ROOT / "config" / "k3_parts"
    variants = {file.stem: parts(file) for file in folder.glob("[!_]*.py")}
    assert variants.pop("k2") == set()
    everything = variants.pop("k3")
    assert everything == set(OFF) and all(len(names) == 1 for names in variants.values())
    assert sorted(name for names in variants.values() for name in names) == sorted(everything)


def test_settings_that_its_parts_replace_get_a_note(k3, capsys):
    train(k3("run", rope_theta=30, balance_rate=0.5, max_iters=0, quiet=False))
    (line,) = capsys.readouterr().err.splitlines()
    assert "rope_theta (with nope=true)" in line and "balance_rate (with quantile" in line
