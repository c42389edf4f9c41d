"""An optimizer's settings follow from what it trains, never from its file's name."""

from pathlib import Path

import pytest
import torch
from conftest import (
    build_model,
    build_optimizer,
    command,
    edited_optimizer,
    optimizer_py,
    weights_of,
)

from nanokimi.errors import UserError
from nanokimi.plugins import optimizers
from train import train

SGD = "import torch\ndef create(params, lr, weight_decay): return torch.optim.SGD(params, lr)\n"


def written(path: Path, source: str) -> str:
    path.write_text(source, encoding="utf-8")
    return str(path)


@pytest.mark.parametrize("size", [0, 2])
@pytest.mark.parametrize(
    "declaration, twin",
    [
        ("", "muon"),
        ("all_parameters = True", "adamw"),
        ("all_parameters = True\nrecipe = 'muon'", "muon"),
    ],
)
def test_a_file_gets_the_recipe_of_what_it_trains(tmp_path, declaration, twin, size):
    rows = "per_optimizer = {'muon': {'beta1': 0.1}, 'adamw': {'beta1': 0.2}}"
    config = written(tmp_path / "config.py", rows)
    expected = command(config, optimizer=twin, size=size).values
    for name in ("mine.py", "muon.py", "adamw.py"):
        file = written(tmp_path / name, SGD + declaration)
        assert command(config, optimizer=file, size=size).values == expected | {"optimizer": file}


def test_a_class_gets_the_recipe_of_what_it_trains():
    name = "torch.optim.Muon"
    assert optimizers.rule_for(name).recipe == "muon"
    flag = {"optimizer_args.all_parameters": True}
    everything = command(optimizer=name, size=1, **flag)
    assert everything.learning_rate == command(optimizer="adamw", size=1).learning_rate


@pytest.mark.parametrize("optimizer", ["muon", "sgd", "lion", "torch.optim.Muon"])
def test_an_unknown_argument_has_its_own_error(tiny, optimizer):
    cfg = tiny(optimizer=optimizer, optimizer_args={"nonsense": 1})
    with pytest.raises(UserError, match="nonsense"):
        build_optimizer(build_model(cfg, 8), cfg)


def test_a_copy_of_optimizer_py_ties_with_muon_and_its_new_rows_are_settings(tiny, tmp_path):
    mine = edited_optimizer(
        tmp_path,
        *("scaling: str | None = None,", "gain=1.0, scaling: str | None = None,"),
        *("flatten=False,\n", "flatten=False, gain=gain,\n"),
        *("alpha=-lr * scale", "alpha=-lr * scale * group['gain']"),
        '    "jordan": [',
        '    "cubic": [(1.5, -0.5, 0.0)],\n    "jordan": [',
        '    "original": lambda',
        '    "one": lambda rows, cols: 1.0,\n    "original": lambda',
    )

    def same_as_muon(name, **changes):
        train(tiny(name, optimizer=mine, **changes))
        theirs = weights_of(tmp_path / name)
        return all(torch.equal(theirs[key], value) for key, value in ours.items())

    train(tiny("ours"))
    ours = weights_of(tmp_path / "ours")
    assert same_as_muon("same") and same_as_muon("gain-1", optimizer_args={"gain": 1.0})
    assert not same_as_muon("gain-2", optimizer_args={"gain": 2.0})
    assert not same_as_muon("cubic", ns_coefficients="cubic")
    assert not same_as_muon("one", optimizer_args={"scaling": "one"})
    with pytest.raises(UserError, match="ns_coefficients must be in .*polar_express"):
        train(tiny("unknown", ns_coefficients="cubic"))


@pytest.mark.parametrize(
    "edit, changed",
    [
        (("X = a * X + B @ X", "X = a * X + 0.9 * B @ X"), "blocks.0.mlp.down"),
        (("A = X @ X.mT", "A = X @ X.mT * (1 if X.size(1) < 9 else 0.9)"), "blocks.0.mlp.down"),
        (("alpha=-lr * scale", "alpha=-2 * lr * scale"), "blocks.0.mlp.down"),
        (("rates = [-lr /", "rates = [-2 * lr /"), "head.weight"),
        (("use_muon = not vector and p not in for_adamw", "use_muon = not vector"), "head.weight"),
    ],
)
def test_an_edit_to_any_part_of_the_copy_takes_effect(tiny, tmp_path, edit, changed):
    def after_a_step(cfg):
        model = build_model(cfg, 8)
        optimizer = build_optimizer(model, cfg)
        torch.manual_seed(0)
        for p in model.parameters():
            p.grad = torch.randn_like(p)
        optimizer.step()
        return model.state_dict()

    ours = after_a_step(tiny())
    mine = after_a_step(tiny(optimizer=edited_optimizer(tmp_path, *edit)))
    untouched = {"head.weight", "blocks.0.mlp.down"} - {changed}
    assert not torch.allclose(mine[changed], ours[changed], atol=1e-4)
    assert all(torch.equal(mine[name], ours[name]) for name in untouched)


BARE_TABLE = """
from torch import nn
from model import Kimi, ModelConfig
class Model(Kimi):
    def __init__(self, config):
        super().__init__(config)
        self.blocks[0].register_parameter("table", nn.Parameter(self.embed.weight.detach() / 2))
    def forward(self, idx, targets=None):
        logits, loss = super().forward(idx, targets)
        return logits, loss if targets is None else loss + self.blocks[0].table[idx].sin().mean()
"""


@pytest.mark.parametrize("optimizer", ["muon", "adamw", "normuon", "torch.optim.Muon"])
def test_a_run_resumes_with_the_routing_that_it_began_with(tiny, tmp_path, monkeypatch, optimizer):
    """An earlier release gave the bare table to Muon."""
    model = written(tmp_path / "tabled.py", BARE_TABLE)
    same = dict(model=model, optimizer=optimizer, min_lr_fraction=1, adamw_learning_rate=0.1)
    with monkeypatch.context() as patch:
        patch.setattr(optimizer_py, "_bare_tables", lambda *_: set())
        train(tiny("whole", max_iters=4, **same))
        train(tiny("parted", max_iters=2, **same))
    train(tiny("parted", max_iters=4, init_from="resume", **same))
    whole, parted = weights_of(tmp_path / "whole"), weights_of(tmp_path / "parted")
    torch.testing.assert_close(parted, whole, rtol=0, atol=0)
