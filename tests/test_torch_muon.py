"""Code written for torch.optim.Muon, run with its Muon and with ours."""

import copy
import inspect
import io

import pytest
import torch
from spectra import relative_error
from torch import nn

from nanokimi import MasterWeights, Muon, shard_muon
from nanokimi.packing import pack, unpack

SHAPES = [(12, 30), (30, 12)]
BF16_ERROR = 0.05  # torch iterates in bf16
CUBIC = (1.5, -0.5, 0)


def matrices():
    return [nn.Parameter(torch.zeros(shape)) for shape in SHAPES]


def train(optimizer, params, steps=range(3), size=1.0):
    """How far these steps move the parameters. A step's gradients depend on its number alone."""
    before = nn.utils.parameters_to_vector(params).detach()
    for step in steps:
        generator = torch.Generator().manual_seed(step)
        for p in params:
            p.grad = size * torch.randn(p.shape, generator=generator)
        optimizer.step()
    return nn.utils.parameters_to_vector(params).detach() - before


def through_a_file(state_dict):
    file = io.BytesIO()
    torch.save(state_dict, file)
    return torch.load(io.BytesIO(file.getvalue()), weights_only=True)


def two_groups(cls, params):
    first = dict(params=params[:1], adjust_lr_fn="match_rms_adamw", ns_coefficients=CUBIC)
    return cls([first, dict(params=params[1:])], lr=0.1, momentum=0.9, adjust_lr_fn=None)


def edited_group(cls, params):
    optimizer = cls(params, adjust_lr_fn="match_rms_adamw")
    optimizer.param_groups[0]["adjust_lr_fn"] = None
    return optimizer


def added_group(cls, params):
    optimizer = cls(params[:1], adjust_lr_fn="match_rms_adamw")
    optimizer.add_param_group(dict(params=params[1:], adjust_lr_fn=None))
    return optimizer


def scheduled_tensor_rate(cls, params):
    optimizer = cls(params, lr=torch.tensor(0.1), adjust_lr_fn=None)
    scheduler = torch.optim.lr_scheduler.ExponentialLR(optimizer, 0.5)
    optimizer.register_step_post_hook(lambda *_: scheduler.step())
    return optimizer


@pytest.mark.filterwarnings("ignore:.*lr_scheduler.step")
@pytest.mark.parametrize(
    "make",
    [
        lambda cls, p: cls(p, adjust_lr_fn=None),
        lambda cls, p: cls(p, adjust_lr_fn="original", ns_coefficients=list(CUBIC)),
        lambda cls, p: cls(p, 0.5, 0.9, 0.6, False, (2, -1.5, 0.5), 1e-7, 3, "match_rms_adamw"),
        lambda cls, p: cls(zip(["wide", "tall"], p), adjust_lr_fn=None),
        two_groups,
        edited_group,
        added_group,
        scheduled_tensor_rate,
    ],
)
def test_the_same_call_gives_the_same_steps(make):
    ours = matrices()
    theirs = matrices()
    expected = train(make(torch.optim.Muon, theirs), theirs)
    assert relative_error(train(make(Muon, ours), ours), expected) < BF16_ERROR


def test_the_arguments_come_in_torchs_order():
    theirs = list(inspect.signature(torch.optim.Muon).parameters)
    assert list(inspect.signature(Muon).parameters)[: len(theirs)] == theirs


def test_eps_is_the_least_norm_that_an_update_is_divided_by():
    def moved(cls, eps):
        params = matrices()
        return train(cls(params, eps=eps, ns_steps=2, adjust_lr_fn=None), params, size=1e-4)

    assert relative_error(moved(Muon, 1e-3), moved(torch.optim.Muon, 1e-3)) < BF16_ERROR
    assert relative_error(moved(Muon, 1e-3), moved(Muon, 1e-30)) > 4 * BF16_ERROR


@pytest.mark.parametrize("shape", SHAPES)
def test_the_default_step_is_a_fifth_of_the_root_of_the_width_times_torchs(shape):
    ours = [nn.Parameter(torch.zeros(shape))]
    theirs = copy.deepcopy(ours)
    expected = 0.2 * shape[1] ** 0.5 * train(torch.optim.Muon(theirs), theirs)
    assert relative_error(train(Muon(ours), ours), expected) < BF16_ERROR


def test_spectral_unclamped_also_shrinks_the_step_of_a_wide_matrix():
    def moved(name):
        wide = matrices()[:1]
        return train(Muon(wide, adjust_lr_fn=name), wide)

    torch.testing.assert_close(moved("spectral_unclamped"), (12 / 30) ** 0.5 * moved("original"))


@pytest.mark.parametrize("wrap", [lambda optimizer: optimizer, MasterWeights, shard_muon])
def test_torchs_saved_state_continues_to_the_same_steps(wrap):
    theirs = matrices()
    reference = two_groups(torch.optim.Muon, theirs)
    train(reference, theirs)
    saved = through_a_file(reference.state_dict())

    ours = copy.deepcopy(theirs)
    optimizer = wrap(Muon([dict(params=[p]) for p in ours]))
    optimizer.load_state_dict(saved)
    expected = train(reference, theirs, range(3, 5))
    assert relative_error(train(optimizer, ours, range(3, 5)), expected) < BF16_ERROR
    assert set(optimizer.state_dict()["state"][0]) == {"momentum"}
    assert "momentum_buffer" in saved["state"][0] and "adjust_lr_fn" in saved["param_groups"][0]


def test_a_saved_state_that_we_cannot_follow_changes_nothing():
    params = matrices()
    optimizer = Muon(params)
    before = optimizer.state_dict()
    with pytest.raises(ValueError, match="momentum"):
        optimizer.load_state_dict(torch.optim.Muon(params, momentum=1.5).state_dict())
    assert optimizer.state_dict() == before


def through_a_checkpoint(state_dict):
    tensors = {}
    return unpack(pack(state_dict, "", tensors), lambda key: tensors[key].clone())


@pytest.mark.parametrize("store", [through_a_file, through_a_checkpoint])
def test_torchs_arguments_survive_our_own_saving(store):
    params = matrices()
    optimizer = two_groups(Muon, params)
    train(optimizer, params)
    twins = copy.deepcopy(params)
    restored = Muon([dict(params=[p]) for p in twins])
    restored.load_state_dict(store(optimizer.state_dict()))
    assert torch.equal(train(restored, twins, [3]), train(optimizer, params, [3]))
