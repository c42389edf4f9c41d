"""Build the optimizer that the settings name: ours, a plug-in file's, or a torch.optim class."""

import inspect
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from pathlib import Path
from types import ModuleType
from typing import TYPE_CHECKING, Any

import torch
from torch.optim import Optimizer

from nanokimi.errors import UserError
from nanokimi.imports import ROOT, run_file
from nanokimi.settings import find_file

if TYPE_CHECKING:
    from optimizer import Group, Muon
    from train import Settings

MUONS_OWN = ("momentum", "nesterov", "ns_steps", "ns_coefficients", "ns_backend", "ns_dtype")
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
    def param_groups(self) -> list["Group"]:  # loading a checkpoint replaces the parts' lists
        return [group for part in self.parts for group in part.param_groups]

    def step(self) -> None:
        for part in self.parts:
            part.step()

    def zero_grad(self, set_to_none: bool = True) -> None:
        for part in self.parts:
            part.zero_grad(set_to_none)


def customize(ours: "Muon", cfg: "Settings") -> Optimizer:
    """Our optimizer with optimizer_args applied, or the one that the settings put in its place."""
    for name, setting in [("lr", "learning_rate"), ("weight_decay", "weight_decay")]:
        if name in cfg.optimizer_args:
            raise UserError(f"optimizer_args.{name} is a setting: use --{setting}")
    path = plugin_file(cfg.optimizer)
    if path:
        with refusals(cfg):  # any other error is a bug in the plug-in, and keeps its traceback
            return from_file(path, cfg, ours)
    with refusals(cfg, Exception):  # no code of the user's runs, so an argument is to blame
        if cfg.optimizer.lower() not in OUR_ARGS:
            return from_torch(cfg, ours)
        return with_arguments(ours, cfg) if cfg.optimizer_args else ours


@contextmanager
def refusals(cfg: "Settings", *kinds: type[Exception]) -> Iterator[None]:
    """Show a UserError, or an error of these kinds, as one line under the optimizer's name."""
    plain: tuple[type[Exception], ...] = (UserError, *kinds)
    try:
        yield
    except plain as error:
        raise UserError(f"optimizer={cfg.optimizer}: {error}") from None


def ignores(optimizer: str, setting: str) -> bool:
    """Whether this is one of Muon's settings, and that optimizer has no use for it."""
    if setting not in MUONS_OWN or optimizer.lower() == "muon":
        return False
    if optimizer.lower() == "adamw":
        return True
    path = plugin_file(optimizer)
    if path:
        return setting not in inspect.signature(read_plugin(path).create).parameters
    return setting not in shared_settings(torch_class(optimizer))


def with_arguments(ours: "Muon", cfg: "Settings") -> Optimizer:
    name = cfg.optimizer.lower()
    args = cfg.optimizer_args
    unknown = sorted(set(args) - set(OUR_ARGS[name]))
    if unknown:
        known = " and ".join(OUR_ARGS[name])
        raise UserError(f"{UNEXPECTED} {unknown[0]!r}; its optimizer_args are {known}")
    for group in ours.param_groups:
        if group["use_muon"]:
            group["scaling"] = args.get("scaling", group["scaling"])
        else:
            group["eps"] = args.get("adamw_eps" if name == "muon" else "eps", group["eps"])
    return type(ours)(ours.param_groups, cfg.learning_rate)  # which checks the values


def shipped() -> dict[str, Path]:
    return {path.stem: path for path in sorted(ROOT.glob("config/optimizers/[!_]*.py"))}


def plugin_file(name: str) -> Path | None:
    return find_file(name) if name.endswith(".py") else shipped().get(name.lower())


def read_plugin(path: Path) -> ModuleType:
    module = run_file(path)
    if not callable(getattr(module, "create", None)):
        raise UserError("the file must define create(params, lr, weight_decay, **args)")
    return module


def from_file(path: Path, cfg: "Settings", ours: "Muon") -> Any:
    """The plug-in's optimizer, joined to AdamW for the parameters that it leaves."""
    module = read_plugin(path)
    if getattr(module, "all_parameters", False):
        return create(module.create, plain_groups(cfg, ours), cfg)

    hidden = [p for group in ours.param_groups if group["use_muon"] for p in group["params"]]
    rest = [group for group in ours.param_groups if not group["use_muon"]]
    theirs = create(module.create, hidden, cfg)
    if not rest:
        return theirs
    return Joined(theirs, type(ours)(rest, cfg.learning_rate))


def create(function: Callable[..., object], params: list, cfg: "Settings") -> Optimizer:
    """Call a plug-in's `create`. It refuses an argument by not taking it, or by a ValueError."""
    signature = inspect.signature(function)
    args = dict(lr=cfg.learning_rate, weight_decay=cfg.weight_decay)
    args |= asked_settings(signature, cfg)
    args |= cfg.optimizer_args
    try:
        signature.bind_partial(params, **args)  # names an unknown argument before a missing one
        signature.bind(params, **args)
    except TypeError as error:
        raise UserError(f"create({', '.join(signature.parameters)}): {error}") from None

    try:
        optimizer = function(params, **args)
    except ValueError as error:
        raise UserError(str(error)) from None
    except TypeError as error:  # it may pass its **args on to a class that does not take them
        if any(f"{UNEXPECTED} {name!r}" in str(error) for name in cfg.optimizer_args):
            raise UserError(str(error)) from None
        raise
    if not isinstance(optimizer, Optimizer):
        kind = type(optimizer).__name__
        raise UserError(f"create must return a torch.optim.Optimizer, not {kind}")
    return optimizer


def asked_settings(signature: inspect.Signature, cfg: "Settings") -> dict[str, Any]:
    """A further argument that has no default and is named after a setting gets that setting."""
    asked = {}
    for argument in list(signature.parameters.values())[3:]:
        if argument.default is not argument.empty:
            continue
        if hasattr(cfg, argument.name):
            asked[argument.name] = getattr(cfg, argument.name)
        elif argument.name == "ns_dtype":  # a user's copy of an earlier train.py lacks it
            asked[argument.name] = "auto"
    return asked


def torch_class(name: str) -> type:
    name = name.lower().removeprefix("torch.optim.")
    if name in UNFIT:
        raise UserError(f"torch's class does not fit: {UNFIT[name]}")
    classes = {key.lower(): x for key, x in vars(torch.optim).items() if isinstance(x, type)}
    if name not in classes:
        known = dict.fromkeys(["muon", "adamw", *shipped(), *sorted(set(classes) - set(UNFIT))])
        raise UserError(f"unknown. Give a plug-in's FILE.py, or one of {', '.join(known)}")
    return classes[name]


def shared_settings(cls: type) -> set[str]:
    return {"momentum", "betas"} & set(inspect.signature(cls).parameters)


def from_torch(cfg: "Settings", ours: "Muon") -> Optimizer:
    cls = torch_class(cfg.optimizer)
    values = {"momentum": cfg.momentum, "betas": (cfg.beta1, cfg.beta2)}
    args = {name: values[name] for name in shared_settings(cls)} | cfg.optimizer_args

    # Most of these classes add their decay to the gradient, where it means something else.
    groups = plain_groups(cfg, ours)
    decays = [group.get("weight_decay", cfg.weight_decay) for group in groups]
    groups = [group | {"weight_decay": 0.0} for group in groups]

    @torch.no_grad()
    def decay(optimizer: Optimizer, *_: object) -> None:
        for group, rate in zip(optimizer.param_groups, decays):
            torch._foreach_mul_(group["params"], 1 - group["lr"] * rate)

    optimizer = cls(groups, lr=cfg.learning_rate, **args)
    optimizer.register_step_pre_hook(decay)
    return optimizer


def plain_groups(cfg: "Settings", ours: "Muon") -> list["Group"]:
    """Every parameter, in groups that any optimizer understands and that hold only exceptions."""
    groups = []
    for group in ours.param_groups:
        plain = {"params": group["params"]}
        if cfg.adamw_learning_rate and not group["use_muon"]:
            plain["lr"] = cfg.adamw_learning_rate
        if not group["weight_decay"]:
            plain["weight_decay"] = 0.0
        groups.append(plain)
    return groups
