"""Each arm's settings: the shared config files, its variant and the flags, for its model."""

from collections.abc import Callable
from copy import deepcopy
from dataclasses import asdict, field, make_dataclass
from functools import partial
from typing import TYPE_CHECKING

from nanokimi import plugins, settings
from nanokimi.comparison.arms import Arm, SettingsDict, changed
from nanokimi.comparison.command import (
    DEFAULT_CONFIG,
    DEFAULTS,
    NO_EFFECT_ON_LOSS,
    NO_MINUTES,
    SHARED,
    Recipe,
)
from nanokimi.errors import UserError
from nanokimi.plugins import models
from nanokimi.settings import sizes
from nanokimi.settings.config_files import run_config
from nanokimi.settings.flags import suggestion
from nanokimi.settings.layers import names_of
from nanokimi.util.imports import find_file
from nanokimi.util.notes import note
from nanokimi.util.once import one_command

if TYPE_CHECKING:
    from train import Settings

Loader = Callable[..., "Settings"]  # called as settings.load is: (cls, configs, flags, inherit=)


def load_arms(
    cls: type["Settings"],
    recipes: list[Recipe],
    configs: list[str],
    flags: SettingsDict,
    load: Loader,
) -> list[Arm]:
    known = asdict(cls())  # every setting of K2 and of the listed models, with its default
    for recipe in recipes:
        if recipe.model:
            known = asdict(models.settings_class(cls, recipe.model)()) | known

    with one_command():
        if not configs and not has_size(recipes, flags, known):
            configs = [DEFAULT_CONFIG]
        arms = {}
        for recipe in recipes:
            cfg = load_settings(cls, recipe, configs, flags, known, load)
            arms[recipe] = Arm(recipe.name, cfg)
        asked = [name.partition(".")[0] for name in flags]
        for recipe, arm in arms.items():
            if recipe.variant:
                asked += variant_settings(recipe.variant, known | asdict(arm.cfg), flags)
        for name in asked:
            having = arms_with(name, list(arms.values()))
            if len(having) < len(arms) and name not in names_of(cls):  # load() tells of K2's
                note_only_for(name, having)
        for arm in arms.values():
            note_overridden_size(arm)
            start_at_own_rate(arm)

    for arm in arms.values():
        if vars(arm.cfg).get("minutes"):
            raise UserError(NO_MINUTES)
        if arm.cfg.tensorboard:
            arm.cfg = changed(arm.cfg, {"tensorboard": False})
        if arm.cfg.init_from != "scratch" or arm.cfg.max_iters <= 0 or arm.cfg.learning_rate <= 0:
            raise UserError("comparing needs init_from=scratch, max_iters > 0, learning_rate > 0")
    for name in SHARED:
        if len({getattr(arm.cfg, name) for arm in arms.values()}) > 1:
            raise UserError(
                f"the arms must share their {', '.join(SHARED)}, "
                f"but they differ in {name}: set it in a shared config file, or as a flag"
            )
    return distinct_arms(arms)


def has_size(recipes: list[Recipe], flags: SettingsDict, known: SettingsDict) -> bool:
    """Then the default config is left out, since it would override all that a size sets."""
    if "size" in flags:
        return bool(settings.literal(flags["size"]))
    for recipe in recipes:
        if recipe.variant:
            file = run_config(find_file(recipe.variant), known)
            if file.values.get("size") and "size" not in file.own_names:
                note(f"{recipe.variant} sets a size, so {DEFAULT_CONFIG} is left out for all arms")
                return True
    return False


def load_settings(
    cls: type["Settings"],
    recipe: Recipe,
    configs: list[str],
    flags: SettingsDict,
    known: SettingsDict,
    load: Loader,
) -> "Settings":
    configs = [*configs, recipe.variant] if recipe.variant else configs
    if recipe.optimizer:
        flags = flags | {"optimizer": recipe.optimizer}
    if not recipe.model:
        return load(cls, configs, flags, inherit=lambda _: DEFAULTS)

    # The other models' settings are no typos. So load with fields for them, then drop those.
    own = models.settings_class(cls, recipe.model)
    others = []
    for name in sorted(set(known) - names_of(own) - names_of(cls)):
        others.append((name, object, field(default_factory=partial(deepcopy, known[name]))))
    widened = make_dataclass("Settings", others, bases=(cls,), kw_only=True)
    flags = flags | {"model": recipe.model}
    cfg = load(widened, configs, flags, inherit=lambda _: DEFAULTS)
    return own(**{name: getattr(cfg, name) for name in names_of(own)})


def variant_settings(variant: str, current: SettingsDict, flags: SettingsDict) -> list[str]:
    """The names of the settings that a variant's file sets."""
    names = [name for name in run_config(find_file(variant), current).values if name in current]
    for name in names:
        if name in flags:
            note(f"--{name} overrides the {name} of {variant}")
    return names


def note_overridden_size(arm: Arm) -> None:
    if not arm.cfg.size:
        return
    names = sizes.overridden(arm.cfg)
    if names:
        note(f"other settings override the size's {', '.join(names)}")


def start_at_own_rate(arm: Arm) -> None:
    """Prodigy's rate is a multiplier near 1. A start far below that was meant for the others."""
    own_rate = plugins.own_settings(arm.cfg.optimizer).get("learning_rate", 0)
    if 0 < arm.cfg.learning_rate < own_rate / 10:
        note(f"{arm.name} finds its own rate, so its search starts at learning_rate={own_rate:g}")
        arm.cfg = changed(arm.cfg, {"learning_rate": own_rate})


def arms_with(name: str, arms: list[Arm]) -> list[Arm]:
    """Those whose model has this setting, of which there must be one."""
    having = [arm for arm in arms if name in names_of(type(arm.cfg))]
    if not having:
        known = set().union(*(names_of(type(arm.cfg)) for arm in arms))
        listed = " or ".join(sorted({arm.cfg.model for arm in arms}))
        hint = suggestion(name, sorted(known))
        raise UserError(f"there is no setting {name!r} for the model {listed}; {hint}")
    return having


def note_only_for(name: str, arms: list[Arm]) -> None:
    note(f"{name} applies only to {', '.join(arm.name for arm in arms)}")


def distinct_arms(arms: dict[Recipe, Arm]) -> list[Arm]:
    """Two variants may be the same for one model, as long as they differ for another."""
    deciding = {}
    for recipe, arm in arms.items():
        values = asdict(arm.cfg)
        deciding[recipe] = {name: values[name] for name in values if name not in NO_EFFECT_ON_LOSS}

    distinct: list[Recipe] = []
    for recipe in arms:
        twin = next((other for other in distinct if deciding[other] == deciding[recipe]), None)
        if twin is None:
            distinct.append(recipe)
            continue
        same = f"{twin.name} and {recipe.name} have the same settings"
        if all(
            deciding[twin._replace(model=model)] == deciding[recipe._replace(model=model)]
            for model in {other.model for other in arms}
        ):
            raise UserError(f"{same}; flags override files")
        note(f"{same}, so only the first is trained")
    return [arms[recipe] for recipe in distinct]
