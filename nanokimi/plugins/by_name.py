"""`--optimizer=package.Class`: which parameters and which settings such a class gets."""

from typing import TYPE_CHECKING, cast

from torch.optim import Optimizer

from nanokimi import scale
from nanokimi.errors import UserError
from nanokimi.plugins import classes, dry_run, given
from nanokimi.plugins.adapter import Adapter, AdapterWithModes
from nanokimi.plugins.classes import one_line
from nanokimi.plugins.groups import at_rates_it_takes, note_once, plain_groups, with_adamw

if TYPE_CHECKING:
    from optimizer import Group, Muon
    from train import Settings

MATRIX_RULES = ("muon", "soap", "shampoo")  # a class with one in its name is for hidden matrices
ALL_PARAMETERS = "all_parameters"  # the one of optimizer_args that is ours, and overrides the name
MUONS_ARGUMENTS = {  # each with its setting
    **{name: name for name in ("momentum", "nesterov", "ns_steps", "ns_coefficients", "ns_dtype")},
    "backend": "ns_backend",
}


def from_package(cfg: "Settings", ours: "Muon") -> Optimizer:
    name = cfg.optimizer
    cls = classes.find_class(name)
    if is_given_muon(name):
        return from_subclass(cls, cfg, ours)
    if scale.under_torchrun() and cfg.zero_stage:
        raise UserError(
            f"zero_stage={cfg.zero_stage} would show it only a part of the model on each rank, "
            "and it may need the whole: use zero_stage=0"
        )
    args = arguments(cls, cfg)
    has_modes = all(callable(getattr(cls, name, None)) for name in ("train", "eval"))
    adapter = AdapterWithModes if has_modes else Adapter

    def build(groups: list["Group"]) -> Optimizer:
        adapted = adapter(
            cls, groups, args, name=name, seed=cfg.seed, compile=cfg.compile, quiet=cfg.quiet
        )
        return cast(Optimizer, adapted)

    everything = trains_everything(cls, cfg.optimizer_args)
    groups = []
    for group in ours.param_groups:
        if everything or group["use_muon"]:
            groups.append(their_group(cls, group, cfg.learning_rate))
    groups = at_rates_it_takes(name, build, groups, cfg.learning_rate, cfg.quiet)

    try:
        resumes_exactly = dry_run.resumes_exactly(build, groups)
    except Exception as error:
        message = str(error) if isinstance(error, UserError) else f"it raised {one_line(error)}"
        hidden = [group for group in groups if group["hidden"]]
        if not dry_run.can_step(build, groups) and dry_run.can_step(build, hidden):
            message += f". It takes hidden matrices: add --optimizer_args.{ALL_PARAMETERS}=false"
        raise UserError(message) from None

    if ALL_PARAMETERS not in cfg.optimizer_args:
        share = "every parameter" if everything else "the hidden matrices, and AdamW the rest"
        flag = f"--optimizer_args.{ALL_PARAMETERS}={str(not everything).lower()}"
        note_once(f"going by its name, {name} trains {share}; {flag} changes that", cfg.quiet)
    if not resumes_exactly:
        note_once(
            f"{name} keeps state outside its state_dict: resuming will not be exact", cfg.quiet
        )
    if classes.finds_its_own_rate(cls) and cfg.learning_rate < 0.1:
        note_once(f"{name} is made for --learning_rate=1, not {cfg.learning_rate:g}", cfg.quiet)
    return build(groups) if everything else with_adamw(build(groups), ours)


def is_given_muon(name: str) -> bool:
    return given.is_class(name) and hasattr(classes.find_class(name), "muon_update")


def from_subclass(cls: type[Optimizer], cfg: "Settings", ours: "Muon") -> Optimizer:
    """A subclass of our Muon takes its place, with both halves, and on the weights themselves."""
    classes.check_arguments(cls, cfg.optimizer_args)
    args = {name: getattr(cfg, setting) for name, setting in MUONS_ARGUMENTS.items()}
    args |= {"lr": cfg.learning_rate, "weight_decay": cfg.weight_decay}
    args = {name: args[name] for name in args if name in classes.arguments_of(cls)}
    # A group's own values would override whatever the subclass passes on to Muon.
    hidden = [group for group in plain_groups(ours, 0) if group["use_muon"]]
    rest = [group for group in ours.param_groups if not group["use_muon"]]
    if "lr" not in args:
        raise UserError("its __init__ must take lr")
    return cls(hidden + rest, **args | cfg.optimizer_args)


def trains_everything(cls: type[Optimizer], optimizer_args: dict) -> bool:
    is_matrix_rule = any(word in cls.__name__.lower() for word in MATRIX_RULES)
    everything = optimizer_args.get(ALL_PARAMETERS, not is_matrix_rule)
    if everything not in (True, False):
        raise UserError(f"optimizer_args.{ALL_PARAMETERS} is true or false, not {everything!r}")
    return everything


def their_group(cls: type[Optimizer], group: "Group", learning_rate: float) -> "Group":
    """One of our groups, for the Adapter."""
    return dict(
        params=list(group["params"]),
        lr=learning_rate if classes.finds_its_own_rate(cls) else group["lr"],
        weight_decay=group["weight_decay"] if "weight_decay" in classes.arguments_of(cls) else None,
        hidden=group["use_muon"],
        stacks=group["use_muon"] and not group["flatten"],  # what is 3-D here is no filter
    )


def settings_by_argument(cls: type[Optimizer], optimizer_args: dict) -> dict[str, tuple[str, ...]]:
    """The class's arguments that are filled from the settings, each with its settings."""
    defaults = classes.arguments_of(cls)
    filled: dict[str, tuple[str, ...]] = {}
    for name in ("weight_decay", "momentum", "beta1", "beta2"):
        if name in defaults:
            filled[name] = (name,)
    betas = defaults.get("betas")
    if isinstance(betas, tuple | list) and len(betas) == 2:  # three would mean something else
        filled["betas"] = ("beta1", "beta2")
    return {name: filled[name] for name in filled if name not in optimizer_args}


def arguments(cls: type[Optimizer], cfg: "Settings") -> dict[str, object]:
    own = {name: value for name, value in cfg.optimizer_args.items() if name != ALL_PARAMETERS}
    if "lr" not in classes.arguments_of(cls) and not classes.takes_any_keyword(cls):
        raise UserError("it takes no lr, so it needs a plug-in file (docs/modifying.md)")
    classes.check_arguments(cls, own)
    args: dict[str, object] = {"lr": cfg.learning_rate}
    for argument, settings in settings_by_argument(cls, own).items():
        values = tuple(getattr(cfg, setting) for setting in settings)
        args[argument] = values if len(values) > 1 else values[0]
    return args | own


def used_settings(optimizer: str, optimizer_args: dict) -> set[str]:
    """Those that reach the class, or the AdamW beside it."""
    try:
        cls = classes.find_class(optimizer)
        everything = trains_everything(cls, optimizer_args)
    except UserError as error:
        raise UserError(f"optimizer={optimizer}: {error}") from None
    used = set().union(*settings_by_argument(cls, optimizer_args).values())
    if is_given_muon(optimizer):
        taken = set(classes.arguments_of(cls)) - set(optimizer_args)
        used |= {setting for name, setting in MUONS_ARGUMENTS.items() if name in taken}
    if is_given_muon(optimizer) or not everything:
        return used | {"adamw_learning_rate", "weight_decay", "beta1", "beta2"}
    return used if classes.finds_its_own_rate(cls) else used | {"adamw_learning_rate"}
