"""Every edit takes effect, or the opening lines name what overrides it."""

import os
import re
import shutil
import sys
from pathlib import Path

import pytest
import torch
from conftest import (
    ROOT,
    TINY,
    assert_resumes_exactly,
    assert_same_weights,
    configured,
    each_step,
    edited_model,
    edited_optimizer,
    flags,
    lines_of,
    python,
    write,
)
from safetensors.torch import load_file
from test_tour import block, section

import nanokimi
from nanokimi import loader
from nanokimi.errors import UserError
from train import train


def test_defaults_in_a_copy_of_optimizer_py_act_as_their_flags(fit, tmp_path):
    mine = edited_optimizer(
        tmp_path,
        *("ns_steps: int = 5", "ns_steps: int = 1"),
        *("nesterov: bool = True", "nesterov: bool = False"),
        *('nts = "jordan"', 'nts = "polar_express"'),
        *("momentum: float = 0.95", "momentum: float = 0.5"),
        *("lr: float = 1e-3", "lr: float = 0.05"),
        *("= (0.9, 0.95)", "= (0.9, 0.5)"),
    )
    muon = dict(ns_steps=1, nesterov=False, ns_coefficients="polar_express", momentum=0.5)
    assert_same_weights(fit(optimizer=mine), fit(learning_rate=0.05, beta2=0.5, **muon))


def test_a_subclasss_defaults_act_as_their_flags(fit):
    class Mine(nanokimi.Muon):
        def __init__(self, params, lr, momentum=0.1, ns_steps=1, **rest):
            super().__init__(params, lr, momentum=momentum, ns_steps=ns_steps, **rest)

    assert_same_weights(fit(optimizer=Mine), fit(momentum=0.1, ns_steps=1), atol=1e-5)


def test_a_copy_may_rename_muon(fit):
    mine = write("mine.py", (ROOT / "optimizer.py").read_text().replace("Muon", "Mine"))
    assert_same_weights(fit(optimizer=mine), fit())


def test_an_edit_to_a_loaded_models_weights_is_exported(fit):
    trained = fit()
    trained.model.embed.weight.data *= 2
    trained.export("exported")
    written = load_file("exported/model.safetensors")["model.embed_tokens.weight"]
    assert torch.equal(written, trained.model.embed.weight)


def test_what_overrides_an_edited_default_is_named(fit, tmp_path, capsys):
    mine = edited_model(tmp_path, "n_layer: int = 2", "n_layer: int = 3")
    assert configured(model=mine).n_layer == 3 and not configured(model=mine).remarks
    fit(model=mine, quiet=False)
    assert "overridden your defaults give way to n_layer=2 (not 3)" in capsys.readouterr().out


def test_an_edit_to_model_py_after_its_import_trains_is_stored_and_is_noticed(text, tmp_path):
    skip = shutil.ignore_patterns(".*", "tests", "docs", "out", "__pycache__", "*venv*")
    clone = shutil.copytree(ROOT, tmp_path / "clone", ignore=skip)
    program = f"""
import pathlib, model, nanokimi
file = pathlib.Path("model.py")
for old, new in [("std: float = 0.2", "std: float = 0.002"), ("float = 0.002", "float = 20.00")]:
    file.write_text(file.read_text().replace(old, new))
    run = nanokimi.fit(**{TINY | {"max_iters": 0}}, dataset={str(text)!r})
    assert (run.folder / "code/model.py").read_text() == file.read_text()
    print(run.model.embed.weight.std().item())
file.write_text(file.read_text().replace("self.embed(idx)", "-self.embed(idx)"))
nanokimi.load(run.folder)
"""
    done = python("-c", program, cwd=clone)
    assert list(map(float, done.stdout.split())) == pytest.approx([0.002, 20], rel=0.2), done.stderr
    assert re.search(r"code has changed.*--model=\S+code.model\.py", done.stderr)


def test_a_copy_of_the_scripts_trains_the_model_py_beside_it(text, tmp_path):
    for name in ("train.py", "optimizer.py"):
        shutil.copy(ROOT / name, tmp_path)
    mine = edited_model(tmp_path, "std: float = 0.2", "std: float = 20.0")
    os.rename(mine, tmp_path / "model.py")
    values = TINY | dict(dataset=text, out_dir="run", max_iters=0)
    assert python("train.py", *flags(**values), cwd=tmp_path).returncode == 0
    assert nanokimi.load(tmp_path / "run").model.embed.weight.std() > 10


FILES = {
    "mine.py": "import parts.deep.a\nfrom loose import b\nfrom parts import c\n"
    "def total():\n    import late\n    return parts.deep.a.x + b.x + c.x + late.x",
    "parts/__init__.py": "",
    "parts/deep/__init__.py": "",
    "parts/deep/a.py": "from ..c import x",
    "parts/c.py": "x = 1",
    "loose/b.py": "import mine\nx = 10",
    "late.py": "x = 100",
}


def test_a_plug_ins_local_files_are_kept_and_run_again_after_an_edit(tmp_path):
    for name, source in FILES.items():
        write(tmp_path / name, source)
    mine = loader.load(tmp_path / "mine.py")
    assert mine.total() == 112 and loader.load(tmp_path / "mine.py") is mine
    assert loader.files_of(mine) == {tmp_path / name: FILES[name].encode() for name in FILES}
    assert not {"parts", "loose", "late"} & set(sys.modules)

    for name, total in [("parts/c.py", 114), ("late.py", 214)]:
        (tmp_path / name).write_text(FILES[name].replace("1", "2"))
        assert loader.load(tmp_path / "mine.py").total() == total


def test_a_file_beside_a_plug_in_never_hides_the_standard_library(tmp_path):
    write(tmp_path / "math.py", "pi = 3")
    assert loader.load(write(tmp_path / "mine.py", "from math import pi")).pi > 3.14


def test_a_config_files_imports_are_read_anew(tmp_path):
    config = write(tmp_path / "config.py", "from common import N\nmax_iters = N\n")
    for n in (20, 30):
        write(tmp_path / "common.py", f"N = {n}")
        assert configured(config).max_iters == n


def test_a_config_file_reads_the_values_that_the_run_would_have(tmp_path):
    config = write(tmp_path / "config.py", "learning_rate *= 2\nmomentum /= 2\n")
    usual = configured(optimizer="adamw").learning_rate
    assert configured(config, optimizer="adamw").learning_rate == 2 * usual
    mine = edited_optimizer(tmp_path, "momentum: float = 0.95", "momentum: float = 0.5")
    assert configured(config, optimizer=mine).momentum == 0.25


@pytest.mark.parametrize("patch", ["model.swiglu", "model.RMSNorm.forward"])
def test_a_plug_ins_patch_of_model_py_stays_with_it(tmp_path, monkeypatch, patch):
    monkeypatch.setitem(sys.modules, "nanokimi.model", loader.top_level("model"))  # to restore it
    monkeypatch.setattr(loader, "newest", {})
    (tmp_path / "mine.py").write_text(f"import model\n{patch} = None\n")
    assert eval(patch, vars(loader.load(tmp_path / "mine.py"))) is None
    assert eval(patch, {"model": loader.top_level("model")}) is not None


# Edits to train.py, the manual's among them, take effect and survive a resume.


def edited_train(folder, *edits):
    return loader.load(Path(edited_model(folder, *edits, original="train.py"))).train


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
    began_with = lines_of(tmp_path / "tuned")[0]["val_loss"]
    assert began_with == lines_of(tmp_path / "plain")[-1]["val_loss"]
    with pytest.raises(UserError, match="kept average in its state.*--accept_code_change"):
        train(tiny("whole", init_from="resume", max_iters=7))


def test_an_average_of_a_wrapped_model_is_scored_with_its_own_weights(tiny, tmp_path):
    wrapped = tiny(activation_checkpointing=True, master_weights=True)
    last = as_documented("An average of the weights", tmp_path)(wrapped)
    saved = train(tiny("saved", init_from=wrapped.out_dir, max_iters=0))
    assert last["val_loss"] == pytest.approx(saved["val_loss"], abs=1e-5)


def test_a_batch_ramp_counts_the_tokens_that_it_trained_on(tiny, tmp_path):
    last = assert_resumes_exactly(tiny(), as_documented("A batch ramp", tmp_path))
    assert last["tokens"] == (2 * 1 + 4 * 4) * 16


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
