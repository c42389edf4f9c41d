"""An optimizer's settings follow from what it trains, never from its file's name."""

import pytest
import torch
from conftest import assert_same_weights, built, command, edited_optimizer, optimizer_py, write

from nanokimi.errors import UserError
from nanokimi.plugins import optimizers
from train import train

SGD = "import torch\ndef create(params, lr, weight_decay): return torch.optim.SGD(params, lr)\n"


@pytest.mark.parametrize(
    "declaration, twin",
    [
        ("", "muon"),
        ("all_parameters = True", "adamw"),
        ("all_parameters = True\nrecipe = 'muon'", "muon"),
    ],
)
def test_a_file_gets_the_recipe_of_what_it_trains(tmp_path, declaration, twin):
    rows = "per_optimizer = {'muon': {'beta1': 0.1}, 'adamw': {'beta1': 0.2}}"
    config = write(tmp_path / "config.py", rows)
    expected = command(config, optimizer=twin, size=2).values
    for name in ("muon.py", "adamw.py"):
        file = str(write(tmp_path / name, SGD + declaration))
        assert command(config, optimizer=file, size=2).values == expected | {"optimizer": file}


def test_a_class_gets_the_recipe_of_what_it_trains():
    name = "torch.optim.Muon"
    assert optimizers.rule_for(name).recipe == "muon"
    flag = {"optimizer_args.all_parameters": True}
    everything = command(optimizer=name, size=1, **flag)
    assert everything.learning_rate == command(optimizer="adamw", size=1).learning_rate


def after_a_step(cfg):
    model, optimizer = built(cfg)
    torch.manual_seed(0)
    for p in model.parameters():
        p.grad = torch.randn_like(p)
    optimizer.step()
    return model.state_dict()


def test_the_new_arguments_and_rows_of_a_copy_of_optimizer_py_are_settings(tiny, tmp_path):
    mine = edited_optimizer(
        tmp_path,
        *("scaling: str | None = None,", "gain=1.0, scaling: str | None = None,"),
        *("flatten=False,\n", "flatten=False, gain=gain,\n"),
        *("alpha=-lr * scale", "alpha=-lr * scale * group['gain']"),
        *('    "jordan": [', '    "cubic": [(1.5, -0.5, 0.0)],\n    "jordan": ['),
    )
    muons = after_a_step(tiny())["blocks.0.mlp.down"]
    for changes in [{}, dict(optimizer_args={"gain": 2.0}), dict(ns_coefficients="cubic")]:
        found = after_a_step(tiny(optimizer=mine, **changes))["blocks.0.mlp.down"]
        assert found.equal(muons) == (not changes)
    with pytest.raises(UserError, match="ns_coefficients must be in .*polar_express"):
        train(tiny(ns_coefficients="cubic"))


@pytest.mark.parametrize(
    "edit, changed",
    [
        (("X = a * X + B @ X", "X = a * X + 0.9 * B @ X"), "blocks.0.mlp.down"),
        (("A = X @ X.mT", "A = X @ X.mT * (1 if X.size(1) < 9 else 0.9)"), "blocks.0.mlp.down"),
        (("rates = [-lr /", "rates = [-2 * lr /"), "head.weight"),
        (("use_muon = not vector and p not in for_adamw", "use_muon = not vector"), "head.weight"),
    ],
)
def test_an_edit_to_any_part_of_the_copy_takes_effect(tiny, tmp_path, edit, changed):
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


@pytest.mark.parametrize("optimizer", ["muon", "adamw", "normuon"])
def test_a_run_resumes_with_the_routing_that_it_began_with(tiny, tmp_path, monkeypatch, optimizer):
    """An earlier release gave the bare table to Muon."""
    model = write(tmp_path / "tabled.py", BARE_TABLE)
    same = dict(model=model, optimizer=optimizer, min_lr_fraction=1, adamw_learning_rate=0.1)
    with monkeypatch.context() as patch:
        patch.setattr(optimizer_py, "_bare_tables", lambda *_: set())
        train(tiny("whole", max_iters=4, **same))
        train(tiny("parted", max_iters=2, **same))
    train(tiny("parted", max_iters=4, init_from="resume", **same))
    assert_same_weights(tmp_path / "parted", tmp_path / "whole")
