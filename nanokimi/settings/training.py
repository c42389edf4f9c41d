"""A run's settings. Later wins: the defaults, the size, an earlier run, config files, flags."""

import difflib
import inspect
from collections.abc import Callable, Iterable
from contextlib import suppress
from dataclasses import MISSING
from pathlib import Path

import torch

from nanokimi.errors import UserError
from nanokimi.loader import ROOT, find_file
from nanokimi.notes import note
from nanokimi.plugins import given, models, optimizers
from nanokimi.settings import sizes
from nanokimi.settings.config import Config
from nanokimi.settings.config_files import ConfigFile, run_config
from nanokimi.settings.flags import optimizer_key, read_layer
from nanokimi.settings.schema import Schema, Values, defaults_in, merge, schema_of

Inherit = Callable[[Values], Values]  # from what was asked for, to what an earlier run settles


def configure(
    cls: type,
    configs: Iterable[str],
    flags: Values,
    inherit: Inherit = lambda _: {},
    other_models: Iterable[str] = (),
) -> Config:
    """`cls` is train.py's Settings. Those of `other_models` and of K2 are no typos."""
    common = common_schema(cls)
    foreign: Schema = {}
    for name in ("k2", *other_models):
        foreign |= model_schema(name, common)

    files: list[ConfigFile] = []

    def so_far(assigned: Values) -> Values:
        asked = merge([*(file.values for file in files), assigned])
        chosen = readable(common, asked | flags)
        choice = defaults_in(common) | chosen
        unasked = defaults_for(cls, choice, chosen.get("max_iters"))
        schema = foreign | full_schema(common, choice)
        return defaults_in(foreign) | unasked | readable(schema, asked)

    for name in configs:
        files.append(run_config(find_file(name), so_far))

    # Which settings exist depends on the model and the optimizer, and any layer may choose those.
    asked = merge(readable(common, layer) for layer in [*(file.values for file in files), flags])
    inherited = inherit(asked)
    choice = merge([defaults_in(common), readable(common, inherited), asked])
    schema = full_schema(common, choice)

    earlier = read_layer(schema, {name: inherited[name] for name in inherited if name in schema})
    layers = [file.settings(foreign | schema) for file in files]
    layers.append(read_layer(foreign | schema, flags))
    asked = for_optimizer(choice, layers)
    left_out = [name for name in asked if name not in schema]
    if left_out and not other_models:
        note(f"model={choice['model']} has no setting {', '.join(left_out)}: left out")

    edited = edited_defaults(common, choice)
    below = merge([defaults_for(cls, choice, asked.get("max_iters")), earlier])
    if choice["size"] and "learning_rate" in asked and below["learning_rate"]:
        factor = asked["learning_rate"] / below["learning_rate"]
        asked.setdefault("adamw_learning_rate", factor * below["adamw_learning_rate"])
    merged = merge([below, asked])

    values = {name: merged[name] for name in schema} | {"model": models.full_name(merged["model"])}
    paths = tuple(file.path for file in files)
    config = Config(values, schema, paths, given=frozenset({*edited, *earlier, *asked}))
    lost = [f"{n}={values[n]} (not {x})" for n, x in edited.items() if values[n] != x]
    if not lost:
        return config
    return config.remarked("overridden", f"your defaults give way to {', '.join(lost)}")


def defaults_for(cls: type, choice: Values, max_iters: int | None) -> Values:
    """Every setting, as it stands for this model, optimizer and size if nothing else is asked."""
    common = common_schema(cls)
    table = {"per_optimizer": getattr(cls, "per_optimizer", {})}
    usual = for_optimizer(choice, [defaults_in(full_schema(common, choice)) | table])
    edited = edited_defaults(common, choice)
    return merge([usual, edited, size_layer(choice, max_iters), needs_of(choice)])


def common_schema(cls: type) -> Schema:
    """A copy of train.py trains the model.py and the optimizer.py that lie beside it."""
    schema = schema_of(cls, *cls.groups)  # type: ignore[attr-defined]
    for name in ("model", "optimizer"):
        beside = Path(inspect.getfile(cls)).resolve().with_name(f"{name}.py")
        if beside.parent != ROOT and beside.is_file():
            schema[name] = schema[name]._replace(default=str(beside))
    return schema


def full_schema(common: Schema, choice: Values) -> Schema:
    schema = model_schema(choice["model"], common) | common
    for name, default in optimizers.own_defaults(rule_of(choice)).items():
        if schema[name].default is MISSING:
            schema[name] = schema[name]._replace(default=default)
    return schema


def model_schema(name: str, common: Schema) -> Schema:
    """Every run has a block_size. vocab_size is the tokenizer's, which then decides the model's."""
    k2 = schema_of(models.load("k2").ModelConfig)
    config_class = models.load(name).ModelConfig
    declared = schema_of(config_class)
    schema = {"block_size": k2["block_size"]}
    for field in models.config_fields(config_class):
        if field == "vocab_size":
            continue
        if field in common:
            raise UserError(f"ModelConfig.{field} has the name of a training setting: rename it")
        schema[field] = declared[field]
        if schema[field].default is MISSING and field in k2:
            schema[field] = declared[field]._replace(default=k2[field].default)
        if schema[field].default is MISSING:
            raise UserError(f"ModelConfig.{field} needs a default, because it is a setting")
    return schema


def rule_of(values: Values) -> optimizers.Rule:
    return optimizers.rule_for(values["optimizer"], values["optimizer_args"])


def readable(schema: Schema, values: Values) -> Values:
    """The settings among these values. A bad one is reported later, with the name of its file."""
    layers = []
    for name, value in values.items():
        if name.partition(".")[0] in schema:
            with suppress(UserError):
                layers.append(read_layer(schema, {name: value}))
    return merge(layers)


def size_layer(choice: Values, max_iters: int | None) -> Values:
    if not choice["size"]:
        return {}
    recipe = rule_of(choice).recipe
    return sizes.of_size(choice["size"], models.full_name(choice["model"]), recipe, max_iters)


def needs_of(choice: Values) -> Values:
    finds_its_rate = rule_of(choice).finds_its_rate
    return {"learning_rate": 1.0, "adamw_learning_rate": 0.0} if finds_its_rate else {}


def edited_defaults(common: Schema, choice: Values) -> Values:
    """Those in which the user's model or optimizer.py differs from ours."""
    ours = defaults_in(model_schema("k2", common))
    ours |= optimizers.own_defaults(optimizers.rule_for("muon")) | optimizers.UNTUNED
    theirs = optimizers.own_defaults(rule_of(choice))
    if models.full_name(choice["model"]) not in models.shipped():
        theirs |= defaults_in(model_schema(choice["model"], common))
    if sizes.is_speedrun(theirs):
        ours |= defaults_in(model_schema("speedrun", common))
    return {name: value for name, value in theirs.items() if value != ours.get(name, value)}


def for_optimizer(choice: Values, layers: list[Values]) -> Values:
    """The layers merged, each followed by its row of per_optimizer.

    A plug-in that has no row under its own name takes its recipe's.
    """
    name = choice["optimizer"]
    own = fallback = optimizer_key(name)
    if name.endswith(".py") or own in optimizers.shipped() or given.is_class(name):
        fallback = rule_of(choice).recipe
        if own in ("muon", "adamw"):  # a file that is only called so
            own = fallback
    expanded = []
    for layer in layers:
        layer = dict(layer)
        table = layer.pop("per_optimizer", {})
        note_unknown_optimizers(set(table) - {own})
        expanded += [layer, table.get(own, table.get(fallback, {}))]
    return merge(expanded)


def note_unknown_optimizers(keys: set[str]) -> None:
    names = [*dir(torch.optim), *optimizers.shipped(), *map(str, Path().glob("*.py"))]
    known = set(map(optimizer_key, names))
    for key in sorted(keys - known):
        if "." not in key:  # a package.Class, which only importing it could check
            nearest = difflib.get_close_matches(key, known, 1)
            hint = f"; did you mean {nearest[0]}?" if nearest else ""
            note(f"per_optimizer has {key!r}, which is no optimizer here and has no effect{hint}")
