"""Models as plug-ins: a file that defines ModelConfig and Model. See docs/modifying.md."""

import hashlib
import inspect
import random
import sys
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from copy import deepcopy
from dataclasses import MISSING, Field, asdict, field, fields, is_dataclass, make_dataclass, replace
from functools import cache
from pathlib import Path
from types import ModuleType
from typing import TYPE_CHECKING, ClassVar, get_type_hints

import numpy as np
import torch
from torch import nn
from torch.nn.parameter import is_lazy

from nanokimi.errors import UserError
from nanokimi.plugins import given
from nanokimi.scale.sparse import sparse_embeddings
from nanokimi.util.files import cache_folder
from nanokimi.util.imports import ROOT, run_file, top_level
from nanokimi.util.once import once_per_command

if TYPE_CHECKING:
    from train import Settings

EVERY_RUN_HAS = ("vocab_size", "block_size")  # whether or not the model asks for them


def shipped() -> dict[str, Path]:
    plugins = {path.stem: path for path in sorted(ROOT.glob("config/models/[!_]*.py"))}
    return {"k2": ROOT / "model.py", **plugins}


def is_name(value: object) -> bool:
    return str(value).lower() in shipped() or str(value).endswith(".py")


@once_per_command
def model_file(name: str) -> Path:
    if not is_name(name):
        raise UserError(f"model must be {', '.join(shipped())} or a FILE.py, not {name!r}")
    if name.lower() in shipped():
        return shipped()[name.lower()]
    for path in (Path(name).expanduser(), ROOT / name):
        if path.is_file():
            return path.resolve()
    raise UserError(f"model={name}: there is no such file")


def full_name(name: str) -> str:
    """The name under which a run can find this model again, from any folder."""
    if given.is_class(name):
        return name
    path = model_file(name)
    names = {file: name for name, file in shipped().items()}
    return names.get(path, str(path))


def load(name: str) -> ModuleType:
    if full_name(name) == "k2":
        return top_level("model")
    if given.is_class(name):
        plugin = as_plugin(given.find(name, "model"))
    else:
        plugin = run_file(model_file(name))
    model_class(plugin)
    if not is_dataclass(getattr(plugin, "ModelConfig", None)):
        raise UserError(f"model={name} must define the dataclass ModelConfig")
    if "vocab_size" not in config_fields(plugin.ModelConfig):
        raise UserError(f"model={name}: its ModelConfig needs the field vocab_size")
    return plugin


def as_plugin(cls: type) -> ModuleType:
    """What a file would define. The config is the dataclass that __init__ is annotated with, here
    or in a base class; else the ModelConfig beside the class; else K2's."""
    if not issubclass(cls, nn.Module):
        raise UserError(f"model={cls.__name__} is no subclass of torch.nn.Module")
    try:
        inspect.signature(cls).bind("config")
    except TypeError:
        raise UserError(f"model={cls.__name__}: its __init__ must take a config alone") from None
    candidates = []
    for base in cls.__mro__:
        with suppress(NameError):  # an annotation that is text may name what is not at hand
            candidates += list(get_type_hints(base.__init__).values())[:1]  # type: ignore[misc]
    candidates.append(getattr(inspect.getmodule(cls), "ModelConfig", None))
    config_class = next(filter(is_dataclass, candidates), top_level("model").ModelConfig)
    plugin = ModuleType(given.PREFIX + cls.__name__)
    vars(plugin).update(Model=cls, ModelConfig=config_class)
    return plugin


def model_class(plugin: ModuleType) -> type[nn.Module]:
    if not hasattr(plugin, "Model"):
        raise UserError(f"{plugin.__file__} must define the class Model")
    return plugin.Model


def module_of(cfg: "Settings") -> ModuleType:
    """For k2, the model.py that train.py imported: a copy of the scripts has its own."""
    if cfg.model == "k2":
        return sys.modules[k2_config_class(type(cfg)).__module__]
    return load(cfg.model)


def k2_config_class(settings: type) -> type:
    return next(cls for cls in settings.__mro__ if cls.__name__ == "ModelConfig")


# Settings


def default_of(item: Field) -> object:
    return item.default if item.default_factory is MISSING else item.default_factory()


def config_fields(config_class: type) -> dict[str, Field]:
    """The fields that can be settings. One that holds a function, say, cannot be saved."""
    return {f.name: f for f in fields(config_class) if f.init and fits_json(default_of(f))}


def fits_json(value: object) -> bool:
    if isinstance(value, dict):
        return all(isinstance(key, str) and fits_json(item) for key, item in value.items())
    if isinstance(value, list | tuple):
        return all(map(fits_json, value))
    return value is MISSING or isinstance(value, int | float | str | None)


def setting_names(plugin: ModuleType) -> set[str]:
    return {*config_fields(plugin.ModelConfig), *EVERY_RUN_HAS}


def settings_class(cls: type, name: str) -> type:
    """train.py's Settings, with this model's fields in place of K2's."""
    base = getattr(cls, "k2_settings", cls)
    if full_name(name) == "k2":
        return base
    return swap_model_fields(base, load(name).ModelConfig)


@cache
def swap_model_fields(base: type, config_class: type) -> type:
    k2_names = {item.name for item in fields(k2_config_class(base))}
    defaults = asdict(base())
    kinds = get_type_hints(config_class)

    new_fields: dict[str, tuple] = {}
    for name in k2_names - set(EVERY_RUN_HAS):
        new_fields[name] = (name, ClassVar)  # this is how a dataclass drops an inherited field
    for name, item in config_fields(config_class).items():
        if name in defaults and name not in k2_names:
            raise UserError(f"ModelConfig.{name} has the name of a training setting: rename it")
        if name == "vocab_size":  # the setting is the tokenizer's, which then decides the model's
            continue
        if item.default_factory is not MISSING:
            default = field(default_factory=item.default_factory)
        elif item.default is not MISSING:
            default = field(default=item.default)
        elif name in defaults:
            default = field(default=defaults[name])
        else:
            raise UserError(f"ModelConfig.{name} needs a default, because it is a setting")
        new_fields[name] = (name, kinds[name], default)

    def check_sizes(cfg: "Settings") -> None:
        config_for(config_class, asdict(cfg))

    def resolved(cfg: "Settings") -> "Settings":
        return replace(cfg, **arguments_for(config_class, asdict(cfg)))

    namespace = {
        "k2_settings": base,
        "config_class": config_class,
        "__post_init__": check_sizes,
        "resolved": resolved,
    }
    return make_dataclass(
        "Settings", new_fields.values(), bases=(base,), namespace=namespace, kw_only=True
    )


def config_for(config_class: type, values: dict[str, object]) -> object:
    """From copies, since __post_init__ may change a list in place."""
    names = set(config_fields(config_class)) & set(values)
    return config_class(**{name: deepcopy(values[name]) for name in names})


def values_of(config: object) -> dict:
    return {name: getattr(config, name) for name in config_fields(type(config))}


def arguments_for(config_class: type, values: dict[str, object]) -> dict:
    """The arguments of ModelConfig, with the widths that its resolved() fills in.

    A run stores these, and not the config's attributes, which __post_init__ may have changed.
    """
    known = config_fields(config_class)
    arguments = {name: values.get(name, default_of(item)) for name, item in known.items()}
    config = config_for(config_class, values)
    if not hasattr(config, "resolved"):
        return arguments

    before = values_of(config)
    after = values_of(config.resolved())
    arguments |= {name: after[name] for name in known if after[name] != before[name]}
    again = values_of(config_for(config_class, arguments))
    if unstable := [name for name in known if again[name] != after[name]]:
        raise UserError(
            f"ModelConfig changes {', '.join(unstable)} each time that it is copied, as resolved() "
            "does: let __post_init__ put the result under another name"
        )
    return arguments


def unused_settings(cfg: "Settings") -> dict[str, str]:
    """The settings that this model has no use for, each with the reason."""
    plugin = module_of(cfg)
    config = config_for(plugin.ModelConfig, asdict(cfg))
    unused = config.unused_settings() if hasattr(config, "unused_settings") else {}
    if not hasattr(model_class(plugin), "after_step"):
        unused |= dict.fromkeys(["qk_clip", "balance_rate"], f"model={cfg.model}")
    return unused


def fixed_settings(cfg: "Settings") -> set[str]:
    """Those that the model declares: with another value, its weights would mean something else."""
    return set(getattr(module_of(cfg).ModelConfig, "fixed_settings", ()))


# Building and measuring


@contextmanager
def seeded(seed: int) -> Iterator[None]:
    """The generators that a model may draw from, seeded, and afterwards as they were."""
    python_state = random.getstate()
    numpy_state = np.random.get_state()
    with torch.random.fork_rng(devices=[]):
        torch.default_generator.manual_seed(seed)
        random.seed(seed)
        np.random.seed(seed % 2**32)
        try:
            yield
        finally:
            random.setstate(python_state)
            np.random.set_state(numpy_state)


def build(plugin: ModuleType | str, values: dict[str, object]) -> nn.Module:
    """A model from settings, of which it takes those that its ModelConfig has."""
    plugin = load(plugin) if isinstance(plugin, str) else plugin
    arguments = arguments_for(plugin.ModelConfig, values)
    model = model_class(plugin)(config_for(plugin.ModelConfig, arguments))
    # Model need not keep its config, but a checkpoint and sampling do.
    vars(model)["config_values"] = {"block_size": values["block_size"]} | arguments
    if any(map(is_lazy, model.state_dict(keep_vars=True).values())):
        with torch.no_grad():  # a lazy layer takes its shape from its first input
            model.eval()(torch.zeros(1, 1, dtype=torch.long))
        model.train()
    return model


def config_values(model: nn.Module) -> dict:
    return vars(model).get("config_values") or values_of(model.config)


def build_plugin(cfg: "Settings", vocab_size: int) -> nn.Module:
    with seeded(cfg.seed):
        model = build(cfg.model, asdict(cfg) | {"vocab_size": vocab_size})
    idx = torch.zeros(1, min(4, cfg.block_size), dtype=torch.long)
    with torch.no_grad():
        outputs = [model.eval()(idx), model(idx, idx)]
    if not all(isinstance(output, tuple | list) and len(output) == 2 for output in outputs):
        raise UserError(f"model={cfg.model}: forward(idx, targets=None) must return (logits, loss)")
    logits, loss = outputs[0][0], outputs[1][1]
    if logits.shape != (*idx.shape, vocab_size):
        raise UserError(
            f"model={cfg.model}: without targets too, the logits must be (B, T, vocab_size), "
            f"here {(*idx.shape, vocab_size)}, but they are {tuple(logits.shape)}"
        )
    if not torch.is_tensor(loss) or loss.ndim:
        raise UserError(f"model={cfg.model}: given targets, the loss must be a single number")
    for name, value in model.state_dict().items():
        if not torch.is_tensor(value):
            raise UserError(f"model={cfg.model}: {name} cannot be saved, as it is no tensor")
    return model.train()


def count_parameters(model: nn.Module, cfg: "Settings") -> tuple[int, int]:
    """All, and those that a token uses: of "experts", experts_per_token; of sparse tables, none."""
    total = sum(p.numel() for p in model.parameters())
    tables = {embedding.weight for embedding in sparse_embeddings(model)}
    active = total - sum(table.numel() for table in tables)
    n_experts = vars(cfg).get("n_experts")
    if not n_experts or "experts_per_token" not in vars(cfg):
        return total, active
    routed = sum(p.numel() for name, p in model.named_parameters() if ".experts." in name)
    return total, active - routed + routed * cfg.experts_per_token // n_experts


# A run names its model's file, and a stranger's run could name any. So a file runs unasked only
# if the user has named it on this machine before.


def trust_marker(path: Path) -> Path:
    folder = cache_folder() / "named-models"
    return folder / hashlib.sha256(bytes(path)).hexdigest()[:32]


def trust(name: str) -> None:
    if name not in shipped() and not given.is_class(name):
        marker = trust_marker(model_file(name))
        with suppress(OSError):  # the user will have to name it again, no more
            marker.parent.mkdir(parents=True, exist_ok=True)
            marker.touch()


def trusted(name: str, run: Path) -> str:
    """The model that a run names, unless running it is for the user to decide."""
    if name in shipped():
        return name
    if given.is_class(name):
        given.find(name, "model")  # or else it says what to pass
        return name
    path = Path(name).resolve()
    if not path.is_file():
        raise UserError(
            f"{run} was trained with the model {name}, which is not there. Name its file "
            f"with --model=FILE.py; the run keeps a copy under {run / 'code'}"
        )
    if path.is_relative_to(run.resolve()) or not trust_marker(path).exists():
        raise UserError(
            f"{run} uses the model {name}, which is code: if you trust it, add --model={name}"
        )
    return name
