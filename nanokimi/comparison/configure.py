"""Each arm's settings: the shared config files, its variant and the flags, for its model."""

from collections.abc import Callable

from nanokimi import settings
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
from nanokimi.loader import find_file
from nanokimi.notes import note
from nanokimi.once import one_command
from nanokimi.settings import Config, sizes, training
from nanokimi.settings.config_files import run_config
from nanokimi.settings.flags import suggestion

Loader = Callable[..., Config]  # start.load


def load_arms(
    cls: type, recipes: list[Recipe], configs: list[str], flags: SettingsDict, load: Loader
) -> list[Arm]:
    models = sorted({recipe.model for recipe in recipes if recipe.model})
    known: SettingsDict = {}  # every setting of K2 and of the listed models, with its default
    for model in ("k2", *models):
        known |= training.configure(cls, [], {"model": model}).values

    with one_command():
        if not configs and not has_size(recipes, flags, known):
            configs = [DEFAULT_CONFIG]
        arms = {}
        for recipe in recipes:
            own_configs = [*configs, recipe.variant] if recipe.variant else configs
            own_flags = {"model": recipe.model, "optimizer": recipe.optimizer}
            own_flags = flags | {name: value for name, value in own_flags.items() if value}
            cfg = load(cls, own_configs, own_flags, lambda _: DEFAULTS, models)
            arms[recipe] = Arm(recipe.name, cfg)
        asked = [name.partition(".")[0] for name in flags]
        for recipe, arm in arms.items():
            if recipe.variant:
                asked += variant_settings(recipe.variant, known | arm.cfg.values, flags)
        for name in asked:
            having = arms_with(name, list(arms.values()))
            if len(having) < len(arms):
                note_only_for(name, having)
        for arm in arms.values():
            note_overridden(arm)
            start_at_own_rate(arm)

    for arm in arms.values():
        if arm.cfg.minutes:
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
            file = run_config(find_file(recipe.variant), lambda _: known)
            if file.values.get("size"):
                note(f"{recipe.variant} sets a size, so {DEFAULT_CONFIG} is left out for all arms")
                return True
    return False


def variant_settings(variant: str, current: SettingsDict, flags: SettingsDict) -> list[str]:
    """The names of the settings that a variant's file sets."""
    file = run_config(find_file(variant), lambda _: current)
    names = [name for name in file.values if name in current]
    for name in names:
        if name in flags:
            note(f"--{name} overrides the {name} of {variant}")
    return names


def note_overridden(arm: Arm) -> None:
    if "overridden" in arm.cfg.remarks:
        note(f"in {arm.name}, {arm.cfg.remarks['overridden']}")
    if arm.cfg.size and (names := sizes.overridden(arm.cfg.values)):
        note(f"other settings override the size's {', '.join(names)}")


def start_at_own_rate(arm: Arm) -> None:
    """Prodigy's rate is a multiplier near 1. A start far below that was meant for the others."""
    if arm.rule.finds_its_rate and 0 < arm.cfg.learning_rate < 0.1:
        note(f"{arm.name} finds its own rate, so its search starts at learning_rate=1")
        arm.cfg = changed(arm.cfg, {"learning_rate": 1.0})


def arms_with(name: str, arms: list[Arm]) -> list[Arm]:
    """Those whose model has this setting, of which there must be one."""
    having = [arm for arm in arms if name in arm.cfg.values]
    if not having:
        known = set().union(*(arm.cfg.values for arm in arms))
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
        values = arm.cfg.values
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
