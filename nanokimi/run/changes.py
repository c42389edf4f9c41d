"""Whether a model's code still means by a checkpoint's weights what the run's code meant."""

from pathlib import Path
from types import ModuleType

import torch
from torch import nn

from nanokimi import models
from nanokimi.errors import UserError, note
from nanokimi.flags import convert
from nanokimi.run import checkpoint, probe
from nanokimi.run.checkpoint import Checkpoint
from nanokimi.run.packing import Tensors


def old_copy(saved: Checkpoint) -> Path | None:
    if "code" not in saved.meta:
        return None
    path = saved.run / saved.meta["code"] / saved.meta["model_file"]
    return path if path.is_file() else None


def use_old_copy(saved: Checkpoint) -> str:
    path = old_copy(saved)
    if path is None:
        return "The run has no copy of its code: give the file that made it as --model=FILE.py"
    return f"The run keeps a copy of its code: to use that, add --model={path}"


def rebuild(saved: Checkpoint, plugin: ModuleType) -> nn.Module:
    """The model in the shape that the run had, with new weights."""
    config_class = plugin.ModelConfig
    known = models.config_fields(config_class)
    values = dict(saved.model_config)
    for setting in set(values) & set(known):
        if isinstance(values[setting], list):  # JSON has no tuples
            values[setting] = convert(config_class, setting, values[setting])
    with torch.random.fork_rng(devices=[]):
        torch.default_generator.manual_seed(saved.settings["seed"])  # for unsaved buffers
        return models.build(plugin, values)


def check_shapes(saved: Checkpoint, model: nn.Module, shapes: dict[str, list[int]]) -> None:
    current = {name: list(value.shape) for name, value in model.state_dict().items()}
    differences = [f"only the model has {name}" for name in current if name not in shapes]
    differences += [f"only the checkpoint has {name}" for name in shapes if name not in current]
    for name, shape in shapes.items():
        if current.get(name, shape) != shape:
            differences.append(f"{name} was {shape} and is {current[name]}")
    if differences:
        more = f", and {len(differences) - 3} more" if len(differences) > 3 else ""
        raise UserError(
            f"the model's code or shape has changed since {saved.path} was saved, and its weights "
            f"do not fit: {'; '.join(differences[:3])}{more}. {use_old_copy(saved)}"
        )


def load_weights(saved: Checkpoint, model: nn.Module, weights: Tensors) -> None:
    check_shapes(saved, model, {name: list(value.shape) for name, value in weights.items()})
    model.load_state_dict(weights)


def has_changed(saved: Checkpoint, model: nn.Module) -> bool:
    """For a model on the CPU, with the checkpoint's weights."""
    if saved.probe is None:
        return False
    idx = torch.tensor([saved.probe.tokens])
    biases = {n: b.clone() for n, b in model.named_buffers() if n.endswith("router_bias")}
    for nudged in probe.tie_breaks(biases):
        model.load_state_dict(nudged, strict=False)
        matches = saved.probe.matches(probe.logits_of(model, idx)[0])
        model.load_state_dict(biases, strict=False)
        if matches:
            return False
    return True


def change_message(saved: Checkpoint) -> str:
    return (
        f"the model's code has changed since {saved.path} was saved, and gives other logits. "
        + use_old_copy(saved)
    )


def lost_settings_message(saved: Checkpoint, names: list[str]) -> str:
    listed = ", ".join(f"{name}={saved.settings.get(name)}" for name in names)
    copy = saved.run / saved.meta.get("code", "code")
    where = f"; the code that made it is in {copy}" if copy.is_dir() else ""
    return f"{saved.run} was trained with {listed}, which today's code has no setting for{where}"


def load_run(
    out_dir: str | Path, which: str, name: str = "", k2: ModuleType | None = None
) -> tuple[Checkpoint, nn.Module]:
    """A checkpoint and its model, on the CPU, after a warning if the model's code has changed.

    `k2` is the caller's model.py, which in a copy of the scripts is not the package's.
    """
    saved, weights = checkpoint.load(out_dir, which)
    if name:
        models.trust(name)
    else:
        name = models.trusted(saved.settings.get("model", "k2"), saved.run)
    plugin = k2 if k2 and name == "k2" else models.load(name)
    known = {*models.config_fields(plugin.ModelConfig), *models.EVERY_RUN_HAS}
    if lost := sorted(set(saved.model_config) - known):
        note(lost_settings_message(saved, lost))
    model = rebuild(saved, plugin)
    load_weights(saved, model, weights)
    if has_changed(saved, model):
        note(change_message(saved))
    return saved, model.eval()
