"""The model that the user gets: the best that the run had."""

import json
import math
import re
import shutil
from pathlib import Path

import pytest
import torch
from conftest import assert_same_weights, stop
from safetensors.torch import load_file
from test_split import prose

import nanokimi
import sample
import train as script
from nanokimi import evaluate
from nanokimi.errors import Diverged
from nanokimi.export.command import ExportSettings, export
from nanokimi.inspection import __main__ as inspect_run


def lowest(run):
    return min(run.metrics, key=lambda line: line.get("val_loss", math.inf))


def test_after_overfitting_everything_takes_the_best_but_resuming(fit, capsys):
    shape = dict(n_embd=32, n_layer=1, block_size=32, batch_size=8, dropout=0, weight_decay=0)
    run = fit(text=prose(12), max_iters=80, eval_interval=10, **shape, quiet=False, sample_tokens=9)
    step = lowest(run)["step"]
    name = f"step-{step:06}"
    shown = capsys.readouterr()
    assert step < 80 and f"step {step} had" in shown.out and "overfit" not in shown.err
    assert run.step == nanokimi.load(run.folder).step == step
    assert nanokimi.load(run.folder, "latest").step == 80
    weights = load_file(run.folder / "checkpoints" / name / "model.safetensors")
    torch.testing.assert_close(sample.load(str(run.folder))[0].state_dict(), weights)

    sample.sample(sample.SampleSettings(out_dir=str(run.folder), max_new_tokens=1))
    assert name in capsys.readouterr().err
    export(ExportSettings(to="best"))
    assert name in capsys.readouterr().out
    export(ExportSettings(to="latest", checkpoint="latest"))
    assert "step-000080" in capsys.readouterr().out
    evaluate.main([run.settings["dataset"], f"--out_dir={run.folder}"])
    assert f"step {step} " in capsys.readouterr().err
    inspect_run.main([str(run.folder)])
    assert re.search(rf"step.{step}\b", (run.folder / "inspect.html").read_text(), re.IGNORECASE)

    tuned = nanokimi.fit(init_from=run.folder, max_iters=0, quiet=True)
    torch.testing.assert_close(tuned.model.state_dict(), weights)
    resumed = nanokimi.fit(init_from="resume", out_dir=run.folder, max_iters=81, quiet=True)
    assert [line["step"] for line in resumed.metrics][-2:] == [80, 81]

    shutil.rmtree(run.folder / "checkpoints" / name)
    assert nanokimi.load(run.folder).step == 81 and "is gone" in capsys.readouterr().err


def scripted(monkeypatch, losses):
    """Evaluations give these losses in turn. Returns the (context, max_tokens) that each was on."""
    asked = []

    def evaluate(model, data, world, context, max_tokens, overlap):
        asked.append((context, max_tokens))
        return {"val_loss": losses[len(asked) - 1], "val_bpb": 1.0}

    monkeypatch.setattr(script, "evaluate", evaluate)
    return asked


@pytest.mark.parametrize("on_all, on_the_sample, best", [(1.0, 2.1, 4), (3.0, 1.9, 6)])
def test_candidates_are_judged_on_the_same_tokens(tiny, monkeypatch, on_all, on_the_sample, best):
    asked = scripted(monkeypatch, [2.5, 2.0, on_all, on_the_sample])
    cfg = tiny(eval_interval=2, eval_tokens=32, short_context_fraction=0.5)
    assert script.train(cfg)["val_loss"] == on_all
    assert asked == [(16, 32), (16, 32), (16, 0), (16, 32)]
    assert nanokimi.load(cfg.out_dir).step == best


@pytest.mark.parametrize("at_the_stop, best", [(1.0, 3), (3.0, 2)])
def test_a_run_that_is_stopped_between_evaluations_is_judged_there(
    tiny, monkeypatch, at_the_stop, best
):
    scripted(monkeypatch, [2.0, at_the_stop, 2.5, 2.5])
    stop(cfg := tiny(eval_interval=2), 3)
    assert nanokimi.load(cfg.out_dir).step == best
    script.train(tiny(eval_interval=2, init_from="resume"))
    assert nanokimi.load(cfg.out_dir).step == 2  # as if it had never stopped


def test_a_high_validation_loss_is_no_divergence_but_an_infinite_one_is(tiny, monkeypatch):
    scripted(monkeypatch, [50.0, 90.0, math.nan])
    assert script.train(tiny(eval_interval=3))["val_loss"] == 90
    with pytest.raises(Diverged, match="val_loss is nan"):
        script.train(tiny("other"))


def test_fine_tuning_is_gentler_and_never_ends_worse_than_it_began(fit):
    base = fit(text=prose(300), max_iters=30)
    tuning = dict(init_from=base.folder, text=prose(30, 1), max_iters=4, quiet=True)
    gentle = nanokimi.fit(**tuning)
    assert gentle.settings["learning_rate"] == 0.003
    wrecked = nanokimi.fit(**tuning, learning_rate=2)
    assert wrecked.settings["learning_rate"] == 2
    assert wrecked.step == 0 and wrecked.metrics[0] == lowest(wrecked)
    torch.testing.assert_close(wrecked.model.state_dict(), base.model.state_dict())


def test_fine_tuning_on_the_same_text_keeps_its_split(fit, text):
    base = fit(dataset=text, val_split="end")
    elsewhere = f"{text.parent}/./{text.name}"
    same = nanokimi.fit(init_from=base.folder, dataset=elsewhere, quiet=True)
    assert same.metrics[0]["val_loss"] == pytest.approx(base.metrics[-1]["val_loss"])


def test_fit_takes_a_list_of_documents_and_the_run_keeps_them(fit, tmp_path):
    texts = [prose(2, seed) for seed in range(50)]
    run = fit(text=texts)
    (tmp_path / "same.json").write_text(json.dumps(texts))
    assert_same_weights(fit(dataset="same.json"), run)
    Path(run.settings["dataset"]).unlink()
    assert len(nanokimi.fit(init_from="resume", out_dir=run.folder, max_iters=7).metrics) == 3
