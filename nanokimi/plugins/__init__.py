"""Build the optimizer that the settings name. docs/modifying.md is the manual.

It is ours, a plug-in file's (files.py), a torch.optim class (torch_optim.py), or any other
package's class (by_name.py).
"""

import inspect
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from typing import TYPE_CHECKING, cast

from torch import nn
from torch.optim import Optimizer

from nanokimi.errors import UserError
from nanokimi.plugins.by_name import from_package, is_given_muon, trains_everything, used_settings
from nanokimi.plugins.classes import (
    UNEXPECTED,
    UnknownArgument,
    find_class,
    is_import_path,
    library_version,
    own_settings,
)
from nanokimi.plugins.files import (
    copy_of_ours,
    declared_recipe,
    from_file,
    plugin_file,
    read_plugin,
    shipped,
)
from nanokimi.plugins.groups import Joined, leave_to
from nanokimi.plugins.torch_optim import from_torch, shared_settings, torch_class
from nanokimi.scale import parts
from nanokimi.scale.sparse import table_optimizer

if TYPE_CHECKING:
    from optimizer import Muon
    from train import Settings

__all__ = [
    "UNEXPECTED",
    "UnknownArgument",
    "builder",
    "customize",
    "ignores",
    "is_others_code",
    "library_version",
    "own_settings",
    "plugin_file",
    "read_plugin",
    "recipe",
    "shipped",
    "unused_settings",
]

MUONS_OWN = ("momentum", "nesterov", "ns_steps", "ns_coefficients", "ns_backend", "ns_dtype")
OPTIMIZER_SETTINGS = (*MUONS_OWN, "adamw_learning_rate", "weight_decay", "beta1", "beta2")
MUONS_ARGUMENTS = {
    "params", "lr", "weight_decay", "momentum", "nesterov", "ns_coefficients", "eps", "ns_steps",
    "adjust_lr_fn", "backend", "scaling", "ns_dtype",
}  # fmt: skip
OUR_ARGS = {"muon": ("scaling", "adamw_eps"), "adamw": ("eps",)}  # the others are settings


def recipe(optimizer: str, optimizer_args: dict) -> str:
    """Whose tuned settings an optimizer starts from: "muon" or "adamw".

    Muon's if it trains the hidden matrices with AdamW beside it, and AdamW's if it trains
    everything. A plug-in file may say otherwise, as `recipe = "muon"`.
    """
    with suppress(UserError):  # building it will say what is wrong
        if is_given_muon(optimizer):
            return "muon"
        if is_import_path(optimizer):
            return "adamw" if trains_everything(find_class(optimizer), optimizer_args) else "muon"
        if path := plugin_file(optimizer):
            return declared_recipe(read_plugin(path))
    return "muon" if optimizer.lower() == "muon" else "adamw"


def builder(optimizer: str, default: Callable[..., "Muon"]) -> Callable[..., "Muon"]:
    """create_optimizer, or that of the copy of optimizer.py that the setting names."""

    def build(*args: object, **kwargs: object) -> "Muon":
        with refusals(optimizer):
            copy = copy_of_ours(optimizer)
        with refusals(optimizer, ValueError):
            return (copy.create_optimizer if copy else default)(*args, **kwargs)

    return build


def customize(ours: "Muon", cfg: "Settings", model: nn.Module | None = None) -> Optimizer:
    """The optimizer that the settings name, with a row-wise one for any sparse embeddings."""
    tables = None if model is None else table_optimizer(model, cfg)
    if tables is None:
        return chosen(ours, cfg)
    leave_to(tables, ours)
    return cast(Optimizer, Joined(*parts(chosen(ours, cfg)), tables))


def chosen(ours: "Muon", cfg: "Settings") -> Optimizer:
    """Our optimizer with optimizer_args applied, or the one that the settings put in its place."""
    for name, setting in [("lr", "learning_rate"), ("weight_decay", "weight_decay")]:
        if name in cfg.optimizer_args:
            raise UserError(f"optimizer_args.{name} is a setting: use --{setting}")
    if is_import_path(cfg.optimizer):
        with refusals(cfg.optimizer):
            return from_package(cfg, ours)
    path = plugin_file(cfg.optimizer)
    if path:
        with refusals(cfg.optimizer):  # any other error is the plug-in's, and keeps its traceback
            copy = copy_of_ours(cfg.optimizer)
            if not copy:
                return from_file(path, cfg, ours)
        with refusals(cfg.optimizer, ValueError, TypeError):
            return with_arguments(ours, "muon", cfg.optimizer_args)
    with refusals(cfg.optimizer, Exception):  # no code of the user's runs: an argument is to blame
        if cfg.optimizer.lower() not in OUR_ARGS:
            return from_torch(cfg, ours)
        return with_arguments(ours, cfg.optimizer.lower(), cfg.optimizer_args)


@contextmanager
def refusals(optimizer: str, *kinds: type[Exception]) -> Iterator[None]:
    """Show a UserError, or an error of these kinds, as one line under the optimizer's name."""
    plain: tuple[type[Exception], ...] = (UserError, *kinds)
    try:
        yield
    except plain as error:
        prefix = f"optimizer={optimizer}: "
        kind = UnknownArgument if isinstance(error, UnknownArgument) else UserError
        raise kind(prefix + str(error).removeprefix(prefix)) from None


def is_others_code(optimizer: str) -> bool:
    """Whether building it runs code that only the user may choose, and never a run's folder."""
    return optimizer.endswith(".py") or is_import_path(optimizer)


def ignores(optimizer: str, setting: str, optimizer_args: dict | None = None) -> bool:
    """Whether this is one of the optimizers' settings, and that optimizer has no use for it."""
    if is_import_path(optimizer) and setting in OPTIMIZER_SETTINGS:
        return setting not in used_settings(optimizer, optimizer_args or {})
    if setting not in MUONS_OWN or optimizer.lower() == "muon":
        return False
    if optimizer.lower() == "adamw":
        return True
    path = plugin_file(optimizer)
    if path:
        if copy_of_ours(optimizer):
            return False
        return setting not in inspect.signature(read_plugin(path).create).parameters
    return setting not in shared_settings(torch_class(optimizer))


def unused_settings(cfg: "Settings") -> list[str]:
    return [name for name in OPTIMIZER_SETTINGS if ignores(cfg.optimizer, name, cfg.optimizer_args)]


def with_arguments(ours: "Muon", name: str, args: dict) -> Optimizer:
    if not args:
        return ours
    added = [key for key in inspect.signature(type(ours)).parameters if key not in MUONS_ARGUMENTS]
    known = [*OUR_ARGS[name], *added]  # a copy of optimizer.py may have more
    unknown = sorted(set(args) - set(known))
    if unknown:
        listed = " and ".join(known)
        raise UnknownArgument(f"{UNEXPECTED} {unknown[0]!r}; its optimizer_args are {listed}")
    own = {key: args[key] for key in added if key in args}
    for group in ours.param_groups:
        group |= own
        if group["use_muon"]:
            group["scaling"] = args.get("scaling", group["scaling"])
        else:
            group["eps"] = args.get("adamw_eps" if name == "muon" else "eps", group["eps"])
    return type(ours)(ours.param_groups, ours.defaults["lr"], **own)  # which checks the values
