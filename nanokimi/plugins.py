"""Build the optimizer that the settings name: ours, a plug-in file's, or a torch.optim class."""

import inspect
import sys
from pathlib import Path
from types import ModuleType
from typing import Any

import torch
from torch.optim import Optimizer

from nanokimi import _ROOT
from nanokimi.errors import UserError
from nanokimi.settings import find_file

MUONS_OWN = ("momentum", "nesterov", "ns_steps", "ns_coefficients", "ns_backend")
OUR_ARGS = {"muon": ("scaling", "adamw_eps"), "adamw": ("eps",)}  # the others are settings
UNEXPECTED = "unexpected keyword argument"  # Python's words, by which compare.py knows a refusal
UNFIT = {
    "lbfgs": "it must evaluate the loss many times in a step",
    "sparseadam": "it takes only sparse gradients",
    "muon": "it takes only 2-D parameters; optimizer=muon is ours",
    "optimizer": "it is only the base class",
}


class Joined:
    """A plug-in's optimizer and the AdamW for the other parameters, stepped as one."""

    def __init__(self, *parts: Optimizer) -> None:
        self.parts = parts

    @property
    def param_groups(self) -> list[dict]:  # loading a checkpoint replaces the parts' lists
        return [group for part in self.parts for group in part.param_groups]

    def step(self) -> None:
        for part in self.parts:
            part.step()

    def zero_grad(self, set_to_none: bool = True) -> None:
        for part in self.parts:
            part.zero_grad(set_to_none)


def customize(ours: Any, cfg: Any) -> Optimizer:
    """Our optimizer with optimizer_args applied, or the one that the settings put in its place."""
    for name, setting in [("lr", "learning_rate"), ("weight_decay", "weight_decay")]:
        if name in cfg.optimizer_args:
            raise UserError(f"optimizer_args.{name} is a setting: use --{setting}")
    path = plugin_file(cfg.optimizer)
    try:
        if path:
            return from_file(path, cfg, ours)
        if cfg.optimizer.lower() in OUR_ARGS:
            return with_arguments(ours, cfg) if cfg.optimizer_args else ours
        return from_torch(cfg, ours)
    except Exception as error:  # a plug-in can raise anything
        kind = "" if isinstance(error, UserError | ValueError) else f"{type(error).__name__}: "
        raise UserError(f"optimizer={cfg.optimizer}: {kind}{error}") from None


def with_arguments(ours: Any, cfg: Any) -> Optimizer:
    name, args = cfg.optimizer.lower(), cfg.optimizer_args
    if unknown := sorted(set(args) - set(OUR_ARGS[name])):
        known = " and ".join(OUR_ARGS[name])
        raise UserError(f"{UNEXPECTED} {unknown[0]!r}; its optimizer_args are {known}")
    for group in ours.param_groups:
        if group["use_muon"]:
            group["scaling"] = args.get("scaling", group["scaling"])
        else:
            group["eps"] = args.get("adamw_eps" if name == "muon" else "eps", group["eps"])
    return type(ours)(ours.param_groups, cfg.learning_rate)  # which checks the values


def ignores(optimizer: str, setting: str) -> bool:
    """Whether this is one of Muon's settings, and that optimizer has no use for it."""
    if setting not in MUONS_OWN or optimizer.lower() == "muon":
        return False
    if path := plugin_file(optimizer):
        return setting not in inspect.signature(read_plugin(path).create).parameters
    return optimizer.lower() == "adamw" or setting not in shared_settings(torch_class(optimizer))


def shipped() -> dict[str, Path]:
    return {path.stem: path for path in sorted(_ROOT.glob("config/optimizers/[!_]*.py"))}


def plugin_file(name: str) -> Path | None:
    return find_file(name) if name.endswith(".py") else shipped().get(name.lower())


def read_plugin(path: Path) -> Any:
    module = sys.modules["nanokimi_plugin"] = ModuleType("nanokimi_plugin")
    module.__file__ = str(path)
    exec(compile(path.read_bytes(), str(path), "exec"), vars(module))  # an import could be stale
    if not callable(getattr(module, "create", None)):
        raise UserError("the file must define create(params, lr, weight_decay, **args)")
    return module


def from_file(path: Path, cfg: Any, ours: Any) -> Any:
    module, groups = read_plugin(path), ours.param_groups
    params: list = [p for group in groups if group["use_muon"] for p in group["params"]]
    rest = [group for group in groups if not group["use_muon"]]
    if getattr(module, "all_parameters", False):
        params, rest = plain_groups(cfg, ours), []
    # A further argument that has no default and is named after a setting gets that setting.
    further = list(inspect.signature(module.create).parameters.values())[3:]
    asked = [p.name for p in further if p.default is p.empty and hasattr(cfg, p.name)]
    args = {name: getattr(cfg, name) for name in asked} | cfg.optimizer_args
    own = module.create(params, lr=cfg.learning_rate, weight_decay=cfg.weight_decay, **args)
    if not isinstance(own, Optimizer):
        raise UserError(f"create must return a torch.optim.Optimizer, not {type(own).__name__}")
    return Joined(own, type(ours)(rest, cfg.learning_rate)) if rest else own


def torch_class(name: str) -> type:
    name = name.lower().removeprefix("torch.optim.")
    classes = {key.lower(): x for key, x in vars(torch.optim).items() if isinstance(x, type)}
    if name in UNFIT:
        raise UserError(f"torch's class does not fit: {UNFIT[name]}")
    if name not in classes:
        known = dict.fromkeys(["muon", "adamw", *shipped(), *sorted(set(classes) - set(UNFIT))])
        raise UserError(f"unknown. Give a plug-in's FILE.py, or one of {', '.join(known)}")
    return classes[name]


def shared_settings(cls: type) -> set[str]:
    return {"momentum", "betas"} & set(inspect.signature(cls).parameters)


def from_torch(cfg: Any, ours: Any) -> Optimizer:
    cls, groups = torch_class(cfg.optimizer), plain_groups(cfg, ours)
    values = {"momentum": cfg.momentum, "betas": (cfg.beta1, cfg.beta2)}
    args = {name: values[name] for name in shared_settings(cls)} | cfg.optimizer_args
    # Most of these classes add their decay to the gradient, where it means something else.
    decays = [group.get("weight_decay", cfg.weight_decay) for group in groups]
    groups = [group | {"weight_decay": 0.0} for group in groups]

    @torch.no_grad()
    def decay(optimizer: Optimizer, *_: Any) -> None:
        for group, rate in zip(optimizer.param_groups, decays):
            torch._foreach_mul_(group["params"], 1 - group["lr"] * rate)

    optimizer = cls(groups, lr=cfg.learning_rate, **args)
    optimizer.register_step_pre_hook(decay)
    return optimizer


def plain_groups(cfg: Any, ours: Any) -> list[dict]:
    """Every parameter, in groups that any optimizer understands and that hold only exceptions."""
    outer = {"lr": cfg.adamw_learning_rate} if cfg.adamw_learning_rate else {}
    return [
        {"params": group["params"]}
        | ({} if group["use_muon"] else outer)
        | ({} if group["weight_decay"] else {"weight_decay": 0.0})
        for group in ours.param_groups
    ]
