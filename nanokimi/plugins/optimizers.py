"""The optimizer that the settings name. Each kind is read into one form, a Rule, and then built."""

import difflib
import inspect
import re
from collections.abc import Callable, Iterable, Mapping
from dataclasses import dataclass, field
from functools import partial
from pathlib import Path
from pkgutil import resolve_name
from types import ModuleType
from typing import cast

import torch
from torch import nn
from torch.optim import Optimizer

from nanokimi import loader
from nanokimi.errors import UserError
from nanokimi.notes import note
from nanokimi.plugins import given
from nanokimi.plugins.adapter import adapted
from nanokimi.scale.optimizers import Joined, parts
from nanokimi.scale.sparse import table_optimizer

Group = dict  # one of an optimizer's param_groups

# Muon's arguments that are settings, each with the setting's name.
MUONS = {name: name for name in ("momentum", "nesterov", "ns_steps", "ns_coefficients", "ns_dtype")}
MUONS["backend"] = "ns_backend"
ADAMWS = ("adamw_learning_rate", "weight_decay", "beta1", "beta2")
# optimizer.py's defaults for these are a library's. A run takes one only once it is edited.
UNTUNED = dict(learning_rate=1e-3, weight_decay=0.1, momentum=0.95, beta1=0.9, beta2=0.95)
MISFIT = re.compile(r"(unexpected|multiple values for) (keyword )?argument|missing \d+ required")
MATRIX_RULES = ("muon", "soap", "shampoo")  # a class with one in its name is for hidden matrices
UNFIT = {
    "lbfgs": "it must evaluate the loss many times in a step",
    "sparseadam": "it takes only sparse gradients",
    "muon": "it takes only 2-D parameters, which it gets as torch.optim.Muon, in this letter case",
    "optimizer": "it is only the base class",
}


@dataclass
class Rule:
    """What a plug-in declares. Without `create`, the optimizer is its optimizer.py's own."""

    create: Callable[..., object] | None  # takes the groups, lr and its arguments
    all_parameters: bool  # or else the hidden matrices, and AdamW the rest
    recipe: str  # whose tuned settings it starts from: "muon" or "adamw"
    settings: dict[str, str | tuple[str, str]]  # its arguments that are filled from the settings
    arguments: list[str]  # those that optimizer_args may give
    takes_any: bool = False  # it has **kwargs too
    finds_its_rate: bool = False  # as Prodigy does. Its `lr` only multiplies what it finds
    ours: ModuleType = field(default_factory=partial(loader.top_level, "optimizer"))
    plugin: ModuleType | None = None  # the file, if there is one
    muon: type[Optimizer] | None = None  # if it is optimizer.py's class, a copy or a subclass

    def takes(self, argument: str) -> bool:
        return self.takes_any or argument in self.arguments


def shipped() -> dict[str, Path]:
    return {path.stem: path for path in sorted(loader.ROOT.glob("config/optimizers/[!_]*.py"))}


def is_others_code(name: str) -> bool:
    """Whether reading it runs code that only the user may choose, and never a run's folder."""
    is_torchs = name.lower().rpartition(".")[0] == "torch.optim" and name != "torch.optim.Muon"
    return given.is_class(name) or ("." in name and not is_torchs)


def rule_for(name: str, args: Mapping | None = None) -> Rule:
    try:
        if name.lower() in ("muon", "adamw"):
            return of_optimizer_py(loader.top_level("optimizer"), name.lower())
        if name.endswith(".py") or name.lower() in shipped():
            return of_file(loader.load(shipped().get(name.lower()) or loader.find_file(name)))
        if not is_others_code(name):
            return of_torch(name)
        cls = find_class(name)
        if given.is_class(name) and hasattr(cls, "muon_update"):
            return of_muon_subclass(cls)
        return of_class(cls, (args or {}).get("all_parameters"))
    except UserError as error:
        raise UserError(f"optimizer={name}: {error}") from None


def of_optimizer_py(module: ModuleType, kind: str) -> Rule:
    fixed = {"params", "lr", "weight_decay", "eps", "adjust_lr_fn", *MUONS}
    muon = next(x for x in reversed(vars(module).values()) if hasattr(x, "muon_update"))
    if kind == "adamw":
        return Rule(None, True, kind, {}, ["eps"], ours=module, plugin=module, muon=muon)
    taken = defaults_of(muon)  # a copy may add some, and remove some
    own = [name for name in taken if name not in fixed] + ["adamw_eps"]
    settings = {name: setting for name, setting in MUONS.items() if name in taken}
    return Rule(None, False, kind, {**settings}, own, ours=module, plugin=module, muon=muon)


def of_file(module: ModuleType) -> Rule:
    create = getattr(module, "create", None)
    factory = getattr(module, "create_optimizer", None)
    if create is None and inspect.getmodule(factory) is module and is_like_ours(module):
        return of_optimizer_py(module, "muon")
    if not callable(create):
        raise UserError(
            "the file must define create(params, lr, weight_decay, **args), "
            "or be a copy of optimizer.py"
        )
    all_parameters = getattr(module, "all_parameters", False)
    recipe = getattr(module, "recipe", "adamw" if all_parameters else "muon")
    if recipe not in ("muon", "adamw"):
        raise UserError(f'recipe must be "muon" or "adamw", not {recipe!r}')

    def on_groups(groups: list[Group], **args: object) -> object:
        return create(
            groups if all_parameters else [p for g in groups for p in g["params"]], **args
        )

    defaults = defaults_of(create)
    asked = [
        name for name in defaults if defaults[name] is inspect.Parameter.empty and name != "lr"
    ]
    settings = dict(zip(asked, asked), weight_decay="weight_decay")
    takes_any = takes_any_keyword(create)
    return Rule(
        on_groups, all_parameters, recipe, {**settings}, list(defaults), takes_any, plugin=module
    )


def is_like_ours(module: ModuleType) -> bool:
    return any(hasattr(value, "muon_update") for value in vars(module).values())


def of_torch(name: str) -> Rule:
    """A class of torch.optim, by its bare name in any letter case."""
    name = name.lower().removeprefix("torch.optim.")
    if name in UNFIT:
        raise UserError(f"torch's class does not fit: {UNFIT[name]}")
    classes = {key.lower(): x for key, x in vars(torch.optim).items() if isinstance(x, type)}
    if name not in classes:
        known = dict.fromkeys(["muon", "adamw", *shipped(), *sorted(set(classes) - set(UNFIT))])
        raise UserError(
            f"unknown. Give a package.Class, a plug-in's FILE.py, or one of {', '.join(known)}"
        )
    defaults = defaults_of(classes[name])
    settings = usual_settings(defaults) | {"weight_decay": "weight_decay"}
    return Rule(partial(with_decoupled_decay, classes[name]), True, "adamw", settings, [*defaults])


def with_decoupled_decay(
    cls: type[Optimizer], groups: list[Group], weight_decay: float, **args: object
) -> Optimizer:
    """Most of torch's classes add their decay to the gradient, where it means something else."""
    decays = [group.get("weight_decay", weight_decay) for group in groups]

    @torch.no_grad()
    def decay(optimizer: Optimizer, *_: object) -> None:
        for group, rate in zip(optimizer.param_groups, decays):
            torch._foreach_mul_(group["params"], 1 - group["lr"] * rate)

    groups = [group | {"weight_decay": 0.0, "use_muon": False} for group in groups]
    optimizer = cls(groups, **args)  # type: ignore[arg-type]
    optimizer.register_step_pre_hook(decay)
    vars(optimizer)["decoupled_decays"] = decays  # for the run's list of who trains what
    return optimizer


def of_muon_subclass(cls: type[Optimizer]) -> Rule:
    """It takes Muon's place, with both halves, and on the weights themselves."""
    defaults = defaults_of(cls)
    offered = MUONS | {"weight_decay": "weight_decay"}
    settings = {name: setting for name, setting in offered.items() if name in defaults}
    return Rule(cls, True, "muon", {**settings}, list(defaults), muon=cls)


def of_class(cls: type[Optimizer], all_parameters: object) -> Rule:
    if all_parameters is None:
        all_parameters = not any(word in cls.__name__.lower() for word in MATRIX_RULES)
    if all_parameters not in (True, False):
        raise UserError(f"optimizer_args.all_parameters is true or false, not {all_parameters!r}")
    defaults = defaults_of(cls)
    return Rule(
        partial(adapted, cls),
        bool(all_parameters),
        recipe="adamw" if all_parameters else "muon",
        settings=usual_settings(defaults) | {"run_seed": "seed", "run_compiles": "compile"},
        arguments=[*defaults, "all_parameters"],
        takes_any=takes_any_keyword(cls),
        finds_its_rate=defaults.get("lr") == 1,
    )


def usual_settings(defaults: dict[str, object]) -> dict[str, str | tuple[str, str]]:
    names = [name for name in ("weight_decay", "momentum", "beta1", "beta2") if name in defaults]
    settings: dict[str, str | tuple[str, str]] = dict(zip(names, names))
    betas = defaults.get("betas")
    if isinstance(betas, tuple | list) and len(betas) == 2:  # three would mean something else
        settings["betas"] = ("beta1", "beta2")
    return settings


def find_class(name: str) -> type[Optimizer]:
    if given.is_class(name):
        found = given.find(name, "optimizer")
    else:
        package, _, class_name = name.rpartition(".")
        try:
            owner = resolve_name(package)
        except Exception as error:
            raise UserError(f"cannot import {package} ({error}): is it installed?") from None
        if not hasattr(owner, class_name):
            raise UserError(f"{package} has no {class_name}{nearest(class_name, dir(owner))}")
        found = getattr(owner, class_name)
    if not (isinstance(found, type) and issubclass(found, Optimizer)) or found is Optimizer:
        raise UserError(
            f"{name} is no subclass of torch.optim.Optimizer. To call anything else, "
            "write a plug-in file (docs/modifying.md)"
        )
    return found


def defaults_of(function: Callable[..., object]) -> dict[str, object]:
    """Of the arguments after the first. A class's **kwargs are taken to go on to its base."""
    arguments = list(inspect.signature(function).parameters.values())[1:]
    named = [x for x in arguments if x.kind not in (x.VAR_POSITIONAL, x.VAR_KEYWORD)]
    defaults = {argument.name: argument.default for argument in named}
    base = function.__mro__[1] if isinstance(function, type) else Optimizer
    if takes_any_keyword(function) and issubclass(base, Optimizer) and base is not Optimizer:
        return defaults_of(base) | defaults
    return defaults


def takes_any_keyword(function: Callable[..., object]) -> bool:
    arguments = inspect.signature(function).parameters.values()
    return any(argument.kind is argument.VAR_KEYWORD for argument in arguments)


def nearest(word: str, known: Iterable[str]) -> str:
    by_lower_case = {name.lower(): name for name in known}
    matches = difflib.get_close_matches(word.lower(), by_lower_case, 1)
    return f"; did you mean {by_lower_case[matches[0]]}?" if matches else ""


# ---- What a rule means for the settings ----


def own_defaults(rule: Rule) -> dict[str, object]:
    """The settings whose defaults stand in its optimizer.py, or that it needs for itself."""
    factory = defaults_of(rule.ours.create_optimizer)
    found = [(name, factory[name]) for name in ("learning_rate", *ADAMWS) if name in factory]
    found += zip(("beta1", "beta2"), cast(tuple, factory["betas"]))
    names = MUONS | {"lr": "learning_rate", "weight_decay": "weight_decay"}
    for muon in filter(None, [loader.top_level("optimizer").Muon, rule.muon]):
        found += [(names[name], x) for name, x in defaults_of(muon).items() if name in names]
    return {name: x for name, x in found if x not in (UNTUNED.get(name), inspect.Parameter.empty)}


def unused_settings(rule: Rule, args: Mapping) -> list[str]:
    """Those of the optimizers' settings that reach neither it nor the AdamW beside it."""
    used = set()
    for argument, setting in rule.settings.items():
        if argument not in args:
            used |= {setting} if isinstance(setting, str) else set(setting)
    if not rule.all_parameters or rule.muon:
        used.update(ADAMWS)
    elif not rule.finds_its_rate:
        used.add("adamw_learning_rate")
    return [name for name in (*MUONS.values(), *ADAMWS) if name not in used]


# ---- Building ----


def build(model: nn.Module, settings: Mapping) -> Optimizer:
    """A plug-in may ask for any of the run's settings by name."""
    name = settings["optimizer"]
    rule = rule_for(name, settings["optimizer_args"])
    tables = table_optimizer(model, settings["sparse_learning_rate"])
    try:
        args = arguments(rule, settings)
        ours = our_optimizer(rule, model, settings, args)
        if tables:
            leave_to(tables, ours)
        optimizers = parts(their_optimizer(rule, ours, settings, args) if rule.create else ours)
    except (UserError, ValueError) as error:  # a plug-in refuses a value by a ValueError
        raise UserError(f"optimizer={name}: {error}") from None

    optimizers += [tables] if tables else []
    optimizer = optimizers[0] if len(optimizers) == 1 else cast(Optimizer, Joined(*optimizers))
    for group in optimizer.param_groups:
        group["peak_lr"] = group["lr"]
    return optimizer


def arguments(rule: Rule, settings: Mapping) -> dict[str, object]:
    own = dict(settings["optimizer_args"])
    for name, setting in [("lr", "learning_rate"), ("weight_decay", "weight_decay")]:
        if name in own:
            raise UserError(f"optimizer_args.{name} is a setting: use --{setting}")
    for name in own:
        if not rule.takes(name):
            hint = nearest(name, rule.arguments) or f"; it takes {', '.join(rule.arguments)}"
            raise UserError(f"unexpected keyword argument {name!r}{hint}")
        if name not in rule.arguments:
            note(
                f"optimizer_args.{name} goes unchecked into **kwargs{nearest(name, rule.arguments)}"
            )

    args = {}
    for name, wanted in rule.settings.items():
        if isinstance(wanted, tuple):
            args[name] = tuple(settings[setting] for setting in wanted)
        elif wanted in settings:
            args[name] = settings[wanted]
        elif name not in own:
            raise UserError(f"{name} has no default, and is no setting: give optimizer_args.{name}")
    own.pop("all_parameters", None)
    return args | own


def our_optimizer(rule: Rule, model: nn.Module, settings: Mapping, args: dict) -> Optimizer:
    """optimizer.py's. Under another rule it still sorts the parameters, and trains what is left."""
    if rule.create:
        args = {}
    elif "eps" in args:
        args = {"adamw_eps": args["eps"]}
    return rule.ours.create_optimizer(
        model,
        "muon" if rule.create else rule.recipe,
        learning_rate=settings["learning_rate"],
        adamw_learning_rate=settings["adamw_learning_rate"] or None,
        weight_decay=settings["weight_decay"],
        betas=(settings["beta1"], settings["beta2"]),
        **args,
    )


def their_optimizer(rule: Rule, ours: Optimizer, settings: Mapping, args: dict) -> Optimizer:
    assert rule.create
    hidden = [plain(group) for group in ours.param_groups if group["use_muon"]]
    rest = [group for group in ours.param_groups if not group["use_muon"]]
    if rule.muon:
        groups = hidden + rest
    elif rule.all_parameters:
        has_own_rate = settings["adamw_learning_rate"] and not rule.finds_its_rate
        groups = hidden + [plain(g) | ({"lr": g["lr"]} if has_own_rate else {}) for g in rest]
    else:
        groups = hidden

    try:
        theirs = rule.create(groups, lr=settings["learning_rate"], **args)
    except TypeError as error:
        if not settings["optimizer_args"] and not MISFIT.search(str(error)):
            raise  # a bug in the plug-in, whose author needs the traceback
        raise UserError(f"{error}: it is given lr and {args}") from None
    if not hasattr(theirs, "param_groups"):
        raise UserError(f"create must return a torch.optim.Optimizer, not {type(theirs).__name__}")
    if rule.all_parameters or not rest:
        return cast(Optimizer, theirs)
    return cast(Optimizer, Joined(cast(Optimizer, theirs), type(ours)(rest, ours.defaults["lr"])))


def plain(group: Group) -> Group:
    """One of our groups, with only what says which parameters it holds."""
    labels = {key: group[key] for key in ("params", "param_names", "use_muon", "flatten")}
    return labels if group["weight_decay"] else labels | {"weight_decay": 0.0}


def leave_to(other: Optimizer, ours: Optimizer) -> None:
    """Take another optimizer's parameters out of ours."""
    taken = {p for group in other.param_groups for p in group["params"]}
    for group in ours.param_groups:
        named = zip(group["param_names"], group["params"])
        kept = {name: p for name, p in named if p not in taken}
        group["param_names"] = list(kept)
        group["params"] = list(kept.values())
    ours.param_groups[:] = [group for group in ours.param_groups if group["params"]]
