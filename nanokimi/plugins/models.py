"""Models as plug-ins: a file that defines ModelConfig and Model. See docs/modifying.md."""

import hashlib
import inspect
import random
from collections.abc import Iterator, Mapping
from contextlib import contextmanager, suppress
from copy import deepcopy
from dataclasses import MISSING, Field, fields, is_dataclass
from pathlib import Path
from types import ModuleType
from typing import get_type_hints

import numpy as np
import torch
from torch import nn
from torch.nn.parameter import is_lazy

from nanokimi import loader
from nanokimi.errors import UserError
from nanokimi.files import cache_folder
from nanokimi.loader import ROOT
from nanokimi.once import once_per_command
from nanokimi.plugins import given
from nanokimi.scale.sparse import sparse_embeddings

EVERY_RUN_HAS = ("vocab_size", "block_size")  # whether or not the model asks for them


def shipped() -> dict[str, Path]:
    plugins = {path.stem: path for path in sorted(ROOT.glob("config/models/[!_]*.py"))}
    return {"k2": ROOT / "model.py", **plugins}


@once_per_command
def model_file(name: str) -> Path:
    if name.lower() in shipped():
        return shipped()[name.lower()]
    if not name.endswith(".py"):
        raise UserError(f"model must be {', '.join(shipped())} or a FILE.py, not {name!r}")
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
    if given.is_class(name):
        plugin = as_plugin(given.find(name, "model"))
    else:
        plugin = loader.load(model_file(name))
    if not hasattr(plugin, "Model"):
        raise UserError(f"model={name} must define the class Model")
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
    candidates = [(given.classes.get() or {}).get(given.config_name(cls))]
    for base in cls.__mro__:
        with suppress(NameError):  # an annotation that is text may name what is not at hand
            candidates += list(get_type_hints(base.__init__).values())[:1]  # type: ignore[misc]
    candidates.append(getattr(inspect.getmodule(cls), "ModelConfig", None))
    config_class = next(filter(is_dataclass, candidates), loader.top_level("model").ModelConfig)
    plugin = ModuleType(given.PREFIX + cls.__name__)
    vars(plugin).update(Model=cls, ModelConfig=config_class)
    return plugin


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


def config_for(config_class: type, values: Mapping) -> object:
    """From copies, since __post_init__ may change a list in place."""
    names = set(config_fields(config_class)) & set(values)
    return config_class(**{name: deepcopy(values[name]) for name in names})


def values_of(config: object) -> dict:
    return {name: getattr(config, name) for name in config_fields(type(config))}


def arguments_for(config_class: type, values: Mapping) -> dict:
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


def unused_settings(settings: Mapping) -> dict[str, str]:
    """The settings that this model has no use for, each with the reason."""
    plugin = load(settings["model"])
    config = config_for(plugin.ModelConfig, settings)
    unused = config.unused_settings() if hasattr(config, "unused_settings") else {}
    if not hasattr(plugin.Model, "after_step"):
        unused |= dict.fromkeys(["qk_clip", "balance_rate"], f"model={settings['model']}")
    return unused


def fixed_settings(name: str) -> set[str]:
    """Those that the model declares: with another value, its weights would mean something else."""
    return set(getattr(load(name).ModelConfig, "fixed_settings", ()))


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


def build(settings: Mapping, vocab_size: int) -> nn.Module:
    """The model that the settings name, with the tokenizer's vocabulary."""
    name = settings["model"]
    model = new_model(name, {**settings, "vocab_size": vocab_size}, settings["seed"])
    idx = torch.zeros(1, min(4, settings["block_size"]), dtype=torch.long)
    with torch.no_grad():
        outputs = [model.eval()(idx), model(idx, idx)]
    if not all(isinstance(output, tuple | list) and len(output) == 2 for output in outputs):
        raise UserError(f"model={name}: forward(idx, targets=None) must return (logits, loss)")
    logits, _ = outputs[0]
    _, loss = outputs[1]
    if logits.shape != (*idx.shape, vocab_size):
        raise UserError(
            f"model={name}: without targets too, the logits must be (B, T, vocab_size), "
            f"here {(*idx.shape, vocab_size)}, but they are {tuple(logits.shape)}"
        )
    if not torch.is_tensor(loss) or loss.ndim:
        raise UserError(f"model={name}: given targets, the loss must be a single number")
    for key, value in model.state_dict().items():
        if not torch.is_tensor(value):
            raise UserError(f"model={name}: {key} cannot be saved, as it is no tensor")
    return model.train()


def new_model(name: str, values: Mapping, seed: int = 0) -> nn.Module:
    """It takes those of the values that its ModelConfig has."""
    plugin = load(name)
    arguments = arguments_for(plugin.ModelConfig, values)
    with seeded(seed):
        model = plugin.Model(config_for(plugin.ModelConfig, arguments))
        if any(map(is_lazy, model.state_dict(keep_vars=True).values())):
            with torch.no_grad():  # a lazy layer takes its shape from its first input
                model.eval()(torch.zeros(1, 1, dtype=torch.long))
    # Model need not keep its config, but a checkpoint and sampling do.
    vars(model)["config_values"] = {"block_size": values["block_size"]} | arguments
    return model.train()


def config_values(model: nn.Module) -> dict:
    return vars(model).get("config_values") or values_of(model.config)


def count_parameters(model: nn.Module) -> tuple[int, int]:
    """All, and those that a token uses: of "experts", experts_per_token; of sparse tables, none."""
    total = sum(p.numel() for p in model.parameters())
    tables = {embedding.weight for embedding in sparse_embeddings(model)}
    active = total - sum(table.numel() for table in tables)
    config = config_values(model)
    if not config.get("n_experts") or "experts_per_token" not in config:
        return total, active
    routed = sum(p.numel() for name, p in model.named_parameters() if ".experts." in name)
    return total, active - routed + routed * config["experts_per_token"] // config["n_experts"]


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
