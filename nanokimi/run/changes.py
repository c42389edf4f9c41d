"""Whether a model's code still means by a checkpoint's weights what the run's code meant."""

import math
from collections.abc import Callable, Collection
from pathlib import Path

import torch
from torch import nn

from nanokimi.device import warm_up_vector_math
from nanokimi.errors import UserError
from nanokimi.files import as_json
from nanokimi.notes import note
from nanokimi.packing import Tensors
from nanokimi.plugins import given, models
from nanokimi.run import checkpoint, optimizer_probe, probe
from nanokimi.run.checkpoint import Checkpoint
from nanokimi.settings import Config
from nanokimi.settings.flags import convert
from nanokimi.settings.schema import schema_of


def old_copy(saved: Checkpoint) -> Path | None:
    if "code" not in saved.meta or given.is_class(saved.settings.get("model")):
        return None
    path = saved.run / saved.meta["code"] / saved.meta["model_file"]
    return path if path.is_file() else None


def use_old_copy(saved: Checkpoint) -> str:
    if given.is_class(saved.settings.get("model")):
        return f"The class as it was is in {saved.run / saved.meta['code'] / 'classes'}"
    path = old_copy(saved)
    if path is None:
        return "The run has no copy of its code: give the file that made it as --model=FILE.py"
    return f"The run keeps a copy of its code: to use that, add --model={path}"


def rebuild(name: str, model_config: dict, seed: int) -> nn.Module:
    """A model in the shape that a run has, with new weights."""
    schema = schema_of(models.load(name).ModelConfig)
    values = dict(model_config)
    for setting in set(values) & set(schema):
        if isinstance(values[setting], list):  # older checkpoints kept no tuples
            values[setting] = convert(schema[setting], setting, values[setting])
    return models.new_model(name, values, seed)  # the seed is for unsaved buffers


def check_repeatable(model: nn.Module, build: Callable[[], nn.Module]) -> None:
    """A checkpoint is of no use unless the model can be built again around its weights."""
    first = build()
    second = build()
    if shapes_of(first.state_dict()) != shapes_of(model.state_dict()):
        raise UserError(
            "the script changes the model's parameters after building it, so no checkpoint could "
            "restore it. Make that change in the model's file"
        )
    second.load_state_dict(first.state_dict())
    config = models.config_values(model)
    idx = torch.tensor([probe.fixed_tokens(config["vocab_size"], min(8, config["block_size"]))])
    expected = probe.logits_of(first, idx)
    if not probe.logits_of(second, idx).allclose(expected, atol=1e-5, equal_nan=True):
        raise UserError(
            "built twice with one seed and the same weights, the model gives other logits, so no "
            "checkpoint could restore it. Keep what it draws at random in a persistent buffer"
        )


def check_model(saved: Checkpoint, cfg: Config, is_own: bool) -> bool:
    """Before training on from a checkpoint. True if the model is another, and that is accepted."""
    if not saved.probe:
        return False
    model = rebuild(cfg.model, saved.model_config, cfg.seed)  # its settings may differ on purpose
    weights = saved.weights()
    fits = shapes_of(weights) == shapes_of(model.state_dict())
    if fits or is_own:
        load_weights(saved, model, weights)
        if not has_changed(saved, model):
            return False
    if is_own or saved.settings.get("model", "k2") == cfg.model:
        stop(change_message(saved, cfg.model), cfg.accept_code_change)
    elif fits:  # or else fitting_weights lists what does not
        note(f"with these weights, model={cfg.model} gives other logits than {saved.run}")
    return True


def check_loop(saved: Checkpoint, cfg: Config, state: dict) -> None:
    """Before resuming: the loop's state and the optimizer's steps must be what they were."""
    if lost := [name for name in saved.meta.get("state_names", []) if name not in state]:
        stop(
            f"the loop of {saved.run} kept {', '.join(lost)} in its state, and today's does not. "
            f"The run keeps a copy of its script in {saved.run / saved.meta['code']}",
            cfg.accept_code_change,
        )
    as_it_was = cfg.values | saved.exact(saved.settings) | {"optimizer": cfg.optimizer}
    movements = optimizer_probe.movements(as_it_was)
    if optimizer_probe.has_changed(saved.meta.get("optimizer_probe"), movements):
        stop(optimizer_message(saved), cfg.accept_code_change)


def shapes_of(weights: Tensors) -> dict[str, list[int]]:
    return {name: list(value.shape) for name, value in weights.items()}


def fitting_weights(saved: Checkpoint, model: nn.Module, needs_all: bool) -> list[str]:
    """The names of the saved weights that the model has too, in the same shape."""
    pieces = saved.tensors("model")
    shapes = {name: pieces.shape(name) for name in pieces.files}
    if needs_all:
        check_shapes(saved, model, shapes)
    current = shapes_of(model.state_dict())
    fitting = [name for name in current if current[name] == shapes.get(name)]
    if current != shapes:
        if not any(len(current[name]) >= 2 for name in fitting):
            raise UserError(f"no matrix of {saved.path} has the name and shape of this model's")
        loaded = sum(math.prod(current[name]) for name in fitting)
        total = sum(map(math.prod, current.values()))
        note(
            f"{saved.run} gives {loaded:,} of the model's {total:,} weights. "
            f"New: {outline(current, fitting)}. Dropped: {outline(shapes, fitting)}"
        )
    if changed := changed_settings(saved, model, ignored=("block_size", "dropout")):
        note(f"going on from {saved.path} with {changed}")
    return fitting


def outline(names: Collection[str], leaving_out: Collection[str]) -> str:
    """The names in words, with "blocks.2" for all that start so, if none of those is left out."""
    shown: dict[str, None] = {}
    for name in names:
        parts = name.split(".")
        for prefix in (".".join(parts[:n]) for n in range(1, len(parts) + 1)):
            if not any(f"{other}.".startswith(f"{prefix}.") for other in leaving_out):
                shown[prefix] = None
                break
    return ", ".join(shown) or "nothing"


def check_shapes(saved: Checkpoint, model: nn.Module, shapes: dict[str, list[int]]) -> None:
    current = shapes_of(model.state_dict())
    differences = [f"only the model has {name}" for name in current if name not in shapes]
    differences += [f"only the checkpoint has {name}" for name in shapes if name not in current]
    for name, shape in shapes.items():
        if current.get(name, shape) != shape:
            differences.append(f"{name} was {shape} and is {current[name]}")
    if not differences:
        return
    listed = "; ".join(differences[:3])
    if len(differences) > 3:
        listed += f", and {len(differences) - 3} more"
    if settings := changed_settings(saved, model):
        raise UserError(f"the weights of {saved.path} do not fit with {settings}: {listed}")
    raise UserError(
        f"the model's code has changed since {saved.path} was saved, and its weights do not fit: "
        f"{listed}. {use_old_copy(saved)}"
    )


def changed_settings(saved: Checkpoint, model: nn.Module, ignored: Collection[str] = ()) -> str:
    """The model's settings that differ from the checkpoint's, in words."""
    now = as_json(models.config_values(model))
    before = as_json(saved.model_config)
    names = [n for n in now if n in before and n not in ignored and now[n] != before[n]]
    return ", ".join(f"{name}={now[name]} (it has {before[name]})" for name in names)


def load_weights(saved: Checkpoint, model: nn.Module, weights: Tensors) -> None:
    check_shapes(saved, model, shapes_of(weights))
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


def change_message(saved: Checkpoint, name: str) -> str:
    message = f"the model's code has changed since {saved.path} was saved, and gives other logits"
    copy = old_copy(saved)
    if copy and copy.resolve() == Path(name).resolve():
        return f"{message}. This is the run's own copy: was it, or a library that it uses, edited?"
    return f"{message}. {use_old_copy(saved)}"


def optimizer_message(saved: Checkpoint) -> str:
    code = saved.run / saved.meta["code"]
    name = Path(saved.settings["optimizer"]).stem.lower()
    copies = [path for path in code.glob("config/optimizers/*.py") if path.stem.lower() == name]
    copies += [code / "optimizer.py"] if name == "muon" else []
    flag = f": to use that, add --optimizer={copies[0]}" if copies else f" in {code}"
    return (
        f"the optimizer's code has changed since {saved.path} was saved, and takes other steps. "
        f"The run keeps a copy of its code{flag}"
    )


def stop(message: str, is_accepted: bool) -> None:
    if not is_accepted:
        raise UserError(f"{message}. To go on with today's code, add --accept_code_change")
    note(message)


def lost_settings_message(saved: Checkpoint, names: list[str]) -> str:
    listed = ", ".join(f"{name}={saved.settings.get(name)}" for name in names)
    copy = saved.run / saved.meta.get("code", "code")
    where = f"; the code that made it is in {copy}" if copy.is_dir() else ""
    return f"{saved.run} was trained with {listed}, which today's code has no setting for{where}"


def load_run(
    out_dir: str | Path, which: str, name: str = "", accept_code_change: bool = False
) -> tuple[Checkpoint, nn.Module]:
    """A checkpoint and its model, on the CPU, unless the model's code has changed."""
    warm_up_vector_math()
    saved, weights = checkpoint.load(out_dir, which)
    if name:
        models.trust(name)
    else:
        name = models.trusted(saved.settings.get("model", "k2"), saved.run)
    if lost := sorted(set(saved.model_config) - models.setting_names(models.load(name))):
        note(lost_settings_message(saved, lost))
    model = rebuild(name, saved.model_config, saved.settings["seed"])
    load_weights(saved, model, weights)
    if has_changed(saved, model):
        stop(change_message(saved, name), accept_code_change)
    return saved, model.eval()
