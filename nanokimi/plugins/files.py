"""A plug-in file: one that defines `create`, or a copy of optimizer.py."""

import inspect
from collections.abc import Callable
from pathlib import Path
from types import ModuleType
from typing import TYPE_CHECKING

from torch.optim import Optimizer

from nanokimi.errors import UserError
from nanokimi.plugins.classes import UNEXPECTED, UnknownArgument
from nanokimi.plugins.groups import at_rates_it_takes, plain_groups, with_adamw
from nanokimi.util.imports import ROOT, find_file, run_file

if TYPE_CHECKING:
    from optimizer import Muon
    from train import Settings


def shipped() -> dict[str, Path]:
    return {path.stem: path for path in sorted(ROOT.glob("config/optimizers/[!_]*.py"))}


def plugin_file(name: str) -> Path | None:
    return find_file(name) if name.endswith(".py") else shipped().get(name.lower())


def read_plugin(path: Path) -> ModuleType:
    module = run_file(path)
    if not callable(getattr(module, "create", None)) and not is_copy(module):
        raise UserError(
            "the file must define create(params, lr, weight_decay, **args), "
            "or be a copy of optimizer.py"
        )
    if declared_recipe(module) not in ("muon", "adamw"):
        raise UserError(f'recipe must be "muon" or "adamw", not {module.recipe!r}')
    return module


def is_copy(module: ModuleType) -> bool:
    """Whether it is a copy of optimizer.py, edited or not."""
    defined_in = getattr(getattr(module, "create_optimizer", None), "__module__", None)
    return defined_in == module.__name__ and not hasattr(module, "create")


def copy_of_ours(optimizer: str) -> ModuleType | None:
    """The copy of optimizer.py that the setting names, if it names one."""
    path = plugin_file(optimizer)
    module = read_plugin(path) if path else None
    return module if module and is_copy(module) else None


def declared_recipe(module: ModuleType) -> str:
    trains_everything = getattr(module, "all_parameters", False)
    return getattr(module, "recipe", "adamw" if trains_everything else "muon")


def from_file(path: Path, cfg: "Settings", ours: "Muon") -> Optimizer:
    """The plug-in's optimizer, joined to AdamW for the parameters that it leaves."""
    module = read_plugin(path)

    def build(params: list) -> Optimizer:
        return create(module.create, params, cfg)

    if getattr(module, "all_parameters", False):
        groups = plain_groups(ours, cfg.adamw_learning_rate)
        return build(at_rates_it_takes(cfg.optimizer, build, groups, cfg.learning_rate, cfg.quiet))
    hidden = [group for group in ours.param_groups if group["use_muon"]]
    theirs = build([p for group in hidden for p in group["params"]])
    return with_adamw(theirs, ours)


def create(function: Callable[..., object], params: list, cfg: "Settings") -> Optimizer:
    """Call a plug-in's `create`. It refuses an argument by not taking it, or by a ValueError."""
    signature = inspect.signature(function)
    args: dict[str, object] = dict(lr=cfg.learning_rate, weight_decay=cfg.weight_decay)
    args |= asked_settings(signature, cfg)
    args |= cfg.optimizer_args
    for bind, refusal in [(signature.bind_partial, UnknownArgument), (signature.bind, UserError)]:
        try:
            bind(params, **args)
        except TypeError as error:
            raise refusal(f"create({', '.join(signature.parameters)}): {error}") from None

    try:
        optimizer = function(params, **args)
    except ValueError as error:
        raise UserError(str(error)) from None
    except TypeError as error:
        # It may pass its **args on to a class that does not take them. Python says so only in text.
        if any(f"{UNEXPECTED} {name!r}" in str(error) for name in cfg.optimizer_args):
            raise UnknownArgument(str(error)) from None
        check_types(signature, cfg.optimizer_args)
        raise
    if not isinstance(optimizer, Optimizer):
        kind = type(optimizer).__name__
        raise UserError(f"create must return a torch.optim.Optimizer, not {kind}")
    return optimizer


def check_types(signature: inspect.Signature, optimizer_args: dict) -> None:
    """After a TypeError, blame a value that is not of its argument's annotated or default type."""
    for name in optimizer_args.keys() & signature.parameters.keys():
        argument = signature.parameters[name]
        value = optimizer_args[name]
        kinds = (argument.annotation, type(argument.default))
        if (int in kinds or float in kinds) and not isinstance(value, int | float):
            raise UserError(f"optimizer_args.{name} must be a number, not {value!r}") from None
        if str in kinds and not isinstance(value, str):
            raise UserError(f"optimizer_args.{name} must be text, not {value!r}") from None


def asked_settings(signature: inspect.Signature, cfg: "Settings") -> dict[str, object]:
    """A further argument that has no default and is named after a setting gets that setting."""
    asked = {}
    for argument in list(signature.parameters.values())[3:]:
        if argument.default is not argument.empty:
            continue
        if hasattr(cfg, argument.name):
            asked[argument.name] = getattr(cfg, argument.name)
    return asked
