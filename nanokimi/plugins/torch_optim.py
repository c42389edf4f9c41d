"""A class of torch.optim, by its bare name in any letter case."""

import inspect
from functools import partial
from typing import TYPE_CHECKING

import torch
from torch.optim import Optimizer

from nanokimi.errors import UserError
from nanokimi.plugins import dry_run
from nanokimi.plugins.classes import check_arguments
from nanokimi.plugins.files import shipped
from nanokimi.plugins.groups import plain_groups

if TYPE_CHECKING:
    from optimizer import Muon
    from train import Settings

UNFIT = {
    "lbfgs": "it must evaluate the loss many times in a step",
    "sparseadam": "it takes only sparse gradients",
    "muon": "it takes only 2-D parameters, which it gets as torch.optim.Muon, in this letter case",
    "optimizer": "it is only the base class",
}


def torch_class(name: str) -> type:
    name = name.lower().removeprefix("torch.optim.")
    if name in UNFIT:
        raise UserError(f"torch's class does not fit: {UNFIT[name]}")
    classes = {key.lower(): x for key, x in vars(torch.optim).items() if isinstance(x, type)}
    if name not in classes:
        known = dict.fromkeys(["muon", "adamw", *shipped(), *sorted(set(classes) - set(UNFIT))])
        raise UserError(
            f"unknown. Give a package.Class, a plug-in's FILE.py, or one of {', '.join(known)}"
        )
    return classes[name]


def shared_settings(cls: type) -> set[str]:
    return {"momentum", "betas"} & set(inspect.signature(cls).parameters)


def from_torch(cfg: "Settings", ours: "Muon") -> Optimizer:
    cls = torch_class(cfg.optimizer)
    check_arguments(cls, cfg.optimizer_args)
    values = {"momentum": cfg.momentum, "betas": (cfg.beta1, cfg.beta2)}
    args = {name: values[name] for name in shared_settings(cls)} | cfg.optimizer_args

    # Most of these classes add their decay to the gradient, where it means something else.
    groups = plain_groups(ours, cfg.adamw_learning_rate)
    decays = [group.get("weight_decay", cfg.weight_decay) for group in groups]
    groups = [group | {"weight_decay": 0.0, "use_muon": False} for group in groups]

    @torch.no_grad()
    def decay(optimizer: Optimizer, *_: object) -> None:
        for group, rate in zip(optimizer.param_groups, decays):
            torch._foreach_mul_(group["params"], 1 - group["lr"] * rate)

    build = partial(cls, lr=cfg.learning_rate, **args)
    if cfg.optimizer_args:  # torch checks some only in a step, such as Adam's capturable
        dry_run.one_step(build, groups)
    optimizer = build(groups)
    optimizer.register_step_pre_hook(decay)
    vars(optimizer)["decoupled_decays"] = decays  # for the run's list of who trains what
    return optimizer
