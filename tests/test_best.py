"""The model that the user gets: the best that the run had, and for a list, one that lists."""

import json
import math
import re
import shutil
from pathlib import Path

import pytest
import torch
from conftest import assert_same_weights, stop
from safetensors.torch import load_file
from test_split import NAMES, prose, sides

import nanokimi
import sample
import train as script
from data import kneser_ney, load_dataset
from nanokimi import evaluate
from nanokimi.errors import Diverged
from nanokimi.export.command import ExportSettings, export
from nanokimi.inspection import __main__ as inspect_run


def lowest(run):
    return min(run.metrics, key=lambda line: line.get("val_loss", math.inf))


def test_after_overfitting_everything_takes_the_best_but_resuming(fit, tmp_path, capsys):
    shape = dict(n_embd=32, n_layer=1, block_size=32, batch_size=8, dropout=0, weight_decay=0)
    run = fit(text=prose(12), max_iters=80, eval_interval=10, **shape, quiet=False, sample_tokens=9)
    step = lowest(run)["step"]
    name = f"step-{step:06}"
    shown = capsys.readouterr()
    assert step < 80 and f"step {step} had" in shown.out and name in shown.err
    assert run.step == nanokimi.load(run.folder).step == step
    assert nanokimi.load(run.folder, "latest").step == 80
    weights = load_file(run.folder / "checkpoints" / name / "model.safetensors")
    torch.testing.assert_close(sample.load(str(run.folder))[0].state_dict(), weights)

    sample.sample(sample.SampleSettings(out_dir=str(run.folder), max_new_tokens=1))
    assert name in capsys.readouterr().err
    export(ExportSettings(out_dir=str(run.folder), to=str(tmp_path / "exported")))
    assert name in capsys.readouterr().out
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


@pytest.fixture
def names(tmp_path):
    (tmp_path / "names.txt").write_text("\n".join(NAMES) + "\n")
    return tmp_path / "names.txt"


def test_a_sorted_list_says_so_and_its_samples_are_lists(fit, names, capsys):
    run = fit(dataset=names, max_iters=60, quiet=False, sample_tokens=20)
    shown = capsys.readouterr().out
    assert "each line of a sorted list" in " ".join(shown.split())
    drawn, verdict = shown.split("loss.png\n\n")[1].split("\n\n")
    data = load_dataset(names, "char")
    ids = " ".join(map(str, data.train)).split(str(data.tokenizer.eot))
    trained_on = {data.tokenizer.decode(map(int, name.split())) for name in ids}
    n_new = sum(name not in trained_on for name in drawn.splitlines())
    assert len(drawn.splitlines()) == 10
    assert verdict == f"{n_new} of these 10 are not in the training text\n"

    listed = run.generate("Lemon\nMa", 300, seed=0).splitlines()
    assert listed[0] == "Lemon" and listed[1].startswith("Ma") and len(listed) > 30
    assert len({name[0] for name in listed if name}) >= 8
    assert sum(name.istitle() for name in listed) > 0.8 * len(listed)


def test_a_closing_sample_that_is_in_the_training_text_is_counted(fit, capsys):
    text = ["ab", "ba"] * 99 + NAMES[:9]
    fit(text=text, max_iters=40, eval_interval=0, quiet=False, sample_tokens=9)
    drawn, verdict = capsys.readouterr().out.split("loss.png\n\n")[1].split("\n\n")
    n_new = sum(line not in text for line in drawn.splitlines())
    assert n_new < 5 and verdict.startswith(f"{n_new} of these")


def test_the_line_ends_of_a_list_count_as_bytes(fit, names, tmp_path):
    run = fit(dataset=names, max_iters=2)
    (tmp_path / "unsorted.txt").write_text("Lemon\nAstro\nMaria\n")
    for result in run.metrics[-1], run.evaluate(tmp_path / "unsorted.txt"):
        assert result["val_bpb"] == pytest.approx(result["val_loss"] / math.log(2))
    train, val = (side.encode() for side in sides(names))
    bits = kneser_ney.bits(train, val)
    assert run.metrics[-1]["baseline_bpb"] == pytest.approx(bits / len(val))


def test_fit_takes_a_list_of_documents_and_the_run_keeps_them(fit, tmp_path):
    texts = [prose(2, seed) for seed in range(50)]
    run = fit(text=texts)
    (tmp_path / "same.json").write_text(json.dumps(texts))
    assert_same_weights(fit(dataset="same.json"), run)
    Path(run.settings["dataset"]).unlink()
    assert len(nanokimi.fit(init_from="resume", out_dir=run.folder, max_iters=7).metrics) == 3


def test_a_model_that_has_seen_no_line_end_reads_other_texts_by_lines(fit, tmp_path):
    base = fit(text=NAMES, max_iters=20)
    unsorted = tmp_path / "unsorted.txt"
    unsorted.write_text("\n".join(sorted(NAMES, key=lambda name: name[::-1])))
    expected = pytest.approx(base.metrics[-1]["val_loss"], rel=0.1)
    assert base.evaluate(unsorted)["val_loss"] == expected
    tuned = nanokimi.fit(init_from=base.folder, dataset=unsorted, max_iters=1)
    assert tuned.metrics[0]["val_loss"] == expected
