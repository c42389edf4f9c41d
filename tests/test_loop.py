"""Edits to the loop and the optimizer, through a resume. What a run reports is what it did."""

import re
from pathlib import Path

import pytest
import torch
from conftest import (
    ROOT,
    assert_resumes_exactly,
    each_step,
    edited_model,
    edited_optimizer,
)
from safetensors.torch import load_file
from test_tour import block, section

import nanokimi
from nanokimi import loader
from nanokimi.errors import UserError
from nanokimi.run.metrics import read_metrics
from train import train


def edited_train(folder, *edits):
    (folder / "script").mkdir(exist_ok=True)
    return loader.load(Path(edited_model(folder / "script", *edits, original="train.py"))).train


def as_documented(heading, folder):
    diff = block(section("modifying.md", heading), "diff")
    edits = []
    for old, new in re.findall(r"^-(.*\n)((?:\+.*\n)+)", diff, re.MULTILINE):
        edits += [old, re.sub(r"(?m)^\+", "", new)]
    return edited_train(folder, *edits)


def test_an_average_of_the_weights_is_what_the_user_gets(tiny, tmp_path):
    averaging = as_documented("An average of the weights", tmp_path)
    assert_resumes_exactly(tiny("whole"), averaging)

    heads = []
    with each_step(lambda run, _: heads.append(run.model.head.weight.detach().clone())):
        train(tiny("plain"))
    expected = heads[0]
    for head in heads[1:]:
        expected = 0.9 * expected + 0.1 * head
    torch.testing.assert_close(nanokimi.load(tmp_path / "whole").model.head.weight, expected)

    averaging(tiny("tuned", init_from=tmp_path / "plain"))
    began_with = read_metrics(tmp_path / "tuned")[0]["val_loss"]
    assert began_with == read_metrics(tmp_path / "plain")[-1]["val_loss"]
    with pytest.raises(UserError, match="kept average in its state.*--accept_code_change"):
        train(tiny("whole", init_from="resume", max_iters=7))


def test_a_batch_ramp_counts_the_tokens_that_it_trained_on(tiny, tmp_path):
    last = assert_resumes_exactly(tiny(), as_documented("A batch ramp", tmp_path))
    assert last["tokens"] == (2 * 1 + 4 * 4) * 16


@pytest.mark.parametrize("setting", ["activation_checkpointing", "master_weights"])
def test_a_copy_of_a_wrapped_model_uses_its_own_weights(tiny, tmp_path, setting):
    last = as_documented("An average of the weights", tmp_path)(tiny(**{setting: True}))
    saved = train(tiny("saved", init_from=tmp_path / "run", max_iters=0))
    assert last["val_loss"] == pytest.approx(saved["val_loss"], abs=1e-5)


def with_lines(folder, before, within, metrics=""):
    """train.py, with a line before the loop, one in it, and more metrics."""
    return edited_train(
        folder,
        *("    validate = partial", f"    {before}\n    validate = partial"),
        *("metrics = {", f"{within}\n            metrics = {{{metrics}"),
        *("import math", "import collections, copy, math"),
    )


def test_tensors_containers_and_numbers_are_restored(tiny, tmp_path):
    counting = with_lines(
        tmp_path,
        "total, seen, last = torch.zeros(()), [], collections.deque(maxlen=5); "
        "state |= dict(total=[total], seen=seen, last=last, n=0, old=model.state_dict())",
        "total += batch_loss; seen.append(step); last.append(step); state['n'] += 1; "
        "state['late'] = state.get('late', 0) + 1; "
        "state['old'] = {name: 0 * x for name, x in state['old'].items()}",
        "'total': total, 'seen': seen, 'counts': [len(last), state['n'], state['late']],",
    )
    last = assert_resumes_exactly(tiny(), counting)
    assert (last["seen"], last["counts"]) == ([1, 2, 3, 4, 5, 6], [5, 6, 6])
    assert last["total"] > 6 * last["loss"]


def test_a_scheduler_of_torchs_resumes(tiny, tmp_path):
    scheduled = edited_train(
        tmp_path,
        "    product = model",
        "    state['lr'] = torch.optim.lr_scheduler.ExponentialLR(optimizer, 0.7)\n"
        "    product = model",
        *('group["lr"] = group["peak_lr"] * lr_scale', "pass"),
        *("optimizer.zero_grad()", "optimizer.zero_grad(); state['lr'].step()"),
    )
    assert_resumes_exactly(tiny(), scheduled)


def test_a_product_that_could_not_be_saved_or_restored_is_refused(tiny, tmp_path):
    for line, message in [
        ("product = copy.deepcopy(model)", "must be in state"),
        ("state['a'] = product = torch.optim.swa_utils.AveragedModel(model)", "take .module"),
    ]:
        with pytest.raises(UserError, match=message):
            with_lines(tmp_path, line, "pass")(tiny())
    with_lines(tmp_path, "state['a'] = nn.Linear(2, 2)", "pass")(tiny())
    with pytest.raises(UserError, match=r"state\['a'\] does not fit"):
        with_lines(tmp_path, "state['a'] = nn.Linear(2, 3)", "pass")(tiny(init_from="resume"))


def test_a_setting_that_a_plug_in_takes_may_change_on_resuming(tiny, tmp_path):
    (tmp_path / "mine.py").write_text(
        "from nanokimi import Muon\n"
        "def create(params, lr, weight_decay, max_iters): return Muon(params, lr / max_iters)"
    )
    train(cfg := tiny(optimizer=tmp_path / "mine.py"))
    assert train(cfg.replace(init_from="resume", max_iters=9))["step"] == 9


@pytest.mark.parametrize(
    "edit",
    [("alpha=-lr * scale", "alpha=-lr * scale * 1.1"), ("rates = [-lr /", "rates = [-2 * lr /")],
)
def test_resuming_after_an_edit_to_the_optimizers_steps_stops(tiny, tmp_path, edit):
    mine = edited_optimizer(tmp_path)
    train(tiny(optimizer=mine))
    edited_optimizer(tmp_path, "import math", "import math  # only a comment")
    train(tiny(optimizer=mine, init_from="resume", max_iters=7, learning_rate=0.1))

    edited_optimizer(tmp_path, *edit)
    with pytest.raises(UserError, match="optimizer's code has changed.*--accept_code") as caught:
        train(tiny(optimizer=mine, init_from="resume", max_iters=8))
    copy = re.search(r"--optimizer=(\S+\.py)", str(caught.value))[1]
    assert train(tiny(optimizer=copy, init_from="resume", max_iters=8))["step"] == 8
    accepting = tiny(optimizer=mine, init_from="resume", max_iters=9, accept_code_change=True)
    assert train(accepting)["step"] == 9


def test_a_run_of_muon_resumes_with_its_own_copy_of_optimizer_py(tiny, tmp_path):
    train(tiny())
    copy = tmp_path / "run" / "code" / "optimizer.py"
    assert copy.read_bytes() == (ROOT / "optimizer.py").read_bytes()
    assert train(tiny(optimizer=copy, init_from="resume", max_iters=7))["step"] == 7


def test_overwriting_leaves_no_old_page_and_a_loaded_model_exports_itself(fit, tmp_path):
    values = dict(out_dir="run", overwrite=True)
    first = fit(**values)
    first.inspect(to=first.folder / "inspect.html")
    fit(**values, seed=1)
    assert not (first.folder / "inspect.html").exists()
    first.model.embed.weight.data *= 2
    first.export(tmp_path / "exported")
    written = load_file(tmp_path / "exported" / "model.safetensors")["model.embed_tokens.weight"]
    assert torch.equal(written, first.model.embed.weight)

    (first.folder / "inspect.html").write_text("the user's own")
    fit(**values)
    assert (first.folder / "inspect.html").exists()
