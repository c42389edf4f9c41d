"""From the command line to the tables of arms. What cannot train is refused before any run."""

import math
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from itertools import combinations, product
from pathlib import Path

from nanokimi import scale, start
from nanokimi.comparison.arms import Arm, Table, changed, data_settings, dataset_of
from nanokimi.comparison.options import MOST, MOST_VALUES, Options, name_and_values
from nanokimi.errors import UserError
from nanokimi.notes import note
from nanokimi.plugins import given, models, optimizers
from nanokimi.settings import Config, checks, literal, split_arguments, training
from nanokimi.settings.flags import suggestion
from nanokimi.settings.schema import Values

DEFAULT_CONFIG = "config/compare.py"
# Under all other settings. A comparison evaluates hundreds of times.
DEFAULTS = {"eval_tokens": 16384, "final_eval_tokens": 131072, "eval_overlap": False}
# Over all other settings.
FIXED = dict(quiet=True, sample_tokens=0, overwrite=False, tensorboard=False, checkpoint_interval=0)

# Arms that differed in one of these could not be paired, or would not be in one folder.
SHARED = (
    "dataset",
    "documents",
    "val_split",
    "seed",
    "final_eval_tokens",
    "eval_overlap",
    "out_dir",
)
NO_EFFECT_ON_LOSS = (
    *FIXED, "eval_interval", "log_interval", "inspect_interval", "eval_tokens", "out_dir",
    "accept_code_change",
)  # fmt: skip
NEVER_VARIED = (
    *NO_EFFECT_ON_LOSS, "learning_rate", "seed", "final_eval_tokens", "init_from", "minutes",
)  # fmt: skip
NEVER_SWEPT = (*NEVER_VARIED, *SHARED, "size", "max_iters", "model", "optimizer")

READING = ("dataset", "encoding", "text_field", "documents", "val_split")
TOKENS_PER_STEP = ("batch_size", "gradient_accumulation_steps", "block_size")
FOLLOW_THE_TEXT = {
    "tokenizer", "vocab_size", "max_iters", "warmup_iters", *TOKENS_PER_STEP, "dropout",
    "weight_decay",
}  # fmt: skip
WORK = ("n_layer", "n_embd", "max_iters", *TOKENS_PER_STEP)  # what a size is for
MOST_ROUNDING = 0.02  # of a run's tokens, to make a whole number of steps


@dataclass
class Request:
    cls: type  # train.py's Settings
    options: Options
    configs: list[str]
    flags: Values

    def asked(self, configs: list[str], flags: Values) -> Config:
        """The settings, before any follows the text."""
        return training.configure(self.cls, configs, flags, other_models=self.options.models)

    def loaded(self, configs: list[str], flags: Values, below: Values) -> Config:
        return start.load(self.cls, configs, flags, lambda _: DEFAULTS | below, self.options.models)


def tables_for(cls: type, options: Options, words: list[str]) -> list[Table]:
    request = Request(cls, options, *split_arguments(words, cls, *cls.groups))  # type: ignore[attr-defined]
    tables = tables_across(request) if options.across else [Table(arms_for(request, {}))]
    for table in tables:
        with errors_at(table.label):
            for arm in table.arms:
                for cfg in arm.candidates():
                    try_building(cfg)
    return tables


def try_building(cfg: Config) -> None:
    data = dataset_of(cfg)
    vocab_size = data.tokenizer.vocab_size
    world = scale.World(cfg.part(scale.Machine), cfg.seed, cfg.batch_size * cfg.block_size)
    checks.check_fit(cfg, len(data.train), len(data.val), vocab_size, world)
    optimizers.build(models.build(cfg.values, vocab_size), cfg.values)


@contextmanager
def errors_at(label: str) -> Iterator[None]:
    try:
        yield
    except UserError as error:
        raise UserError(f"at {label}: {error}" if label else error) from None


# ---- The arms of one table ----


def arms_for(request: Request, at: Values) -> list[Arm]:
    """Every combination of the listed models, variants and optimizers. `at` has more flags."""
    options = request.options
    lists = dict(model=options.models, variant=options.variants, optimizer=options.optimizers)
    if not any(lists.values()):
        lists["optimizer"] = ["adamw", "muon"]
    lists = {kind: entries for kind, entries in lists.items() if entries}
    flags = request.flags | at
    for kind in lists.keys() & flags.keys():
        raise UserError(f"name the {kind}s to compare with --{kind}s=A,B, not --{kind}")
    if math.prod(map(len, lists.values())) > MOST:
        raise UserError(f"a comparison may have at most {MOST} arms")

    choices = [dict(zip(lists, entries)) for entries in product(*lists.values())]
    names = [" ".join(map(short_name, choice.values())) for choice in choices]
    if "" in names or len(set(names)) < len(names):
        raise UserError(f"every arm needs a name or file name of its own, but they are {names}")

    own_arguments = {name: flags[name] for name in flags if name.startswith("optimizer_args.")}
    flags = {name: flags[name] for name in flags if name not in own_arguments}
    arms = list(map(Arm, names, settings_for(request, choices, flags)))
    for name in flags:
        check_known(name, arms)
    for name, value in own_arguments.items():
        for arm in [arm for arm in arms if uses(arm, name)] or arms:  # then building one says why
            arm.cfg = changed(arm.cfg, {name: value})
    for sweep in options.sweep:
        add_sweep(arms, sweep)
    check_comparable(arms)
    return arms


def short_name(entry: str) -> str:
    return Path(entry).name.removesuffix(".py").removeprefix(given.PREFIX)


def settings_for(request: Request, choices: list[Values], flags: Values) -> list[Config]:
    """Later wins: the defaults, the config files, the arm's variant, the flags."""
    variants = [[choice.pop("variant")] if "variant" in choice else [] for choice in choices]
    configs = request.configs
    asked = [request.asked(configs + v, choice | flags) for v, choice in zip(variants, choices)]
    if any(cfg.minutes for cfg in asked):
        raise UserError("minutes would give the arms different numbers of steps: use --size=N")
    has_default_config = not configs and not any(cfg.size for cfg in asked)
    if has_default_config:  # not beside a size, since it would override all that the size sets
        configs = [DEFAULT_CONFIG]

    text = {name: asked[0].values[name] for name in asked[0].given.intersection(READING)}
    first = request.loaded(configs, text | choices[0] | flags, {})
    cfgs = []
    for variant, choice, wanted in zip(variants, choices, asked):
        own = choice | flags
        if variant:
            note_overridden(request, variant, choice, flags)
        if has_default_config:  # which must not undo a default that the user has edited
            own = {name: wanted.values[name] for name in request.asked([], choice).given} | own
        cfg = request.loaded(configs + variant, own, as_for(first, wanted))
        rule = optimizers.rule_for(cfg.optimizer, cfg.optimizer_args)
        if rule.finds_its_rate and 0 < cfg.learning_rate < 0.1:  # Prodigy's is a factor near 1
            cfg = cfg.replace(learning_rate=1.0)
        cfgs.append(cfg.replace(**FIXED))
    return cfgs


def note_overridden(request: Request, variant: list[str], choice: Values, flags: Values) -> None:
    """The variant is read on top of the shared config files, since those may choose the model."""
    before = request.asked(request.configs, choice)
    after = request.asked(request.configs + variant, choice)
    for name in sorted(after.given.intersection(flags)):
        if name not in before.given or before.values.get(name) != after.values.get(name):
            note(f"--{name} overrides the {name} of {variant[0]}")


def as_for(first: Config, asked: Config) -> Values:
    """What follows the text is chosen once, for the first arm, or it would favour some."""
    if asked.size != first.size:
        return {}
    names = (FOLLOW_THE_TEXT & set(first.values)) - first.given - asked.given
    if "tokenizer" in asked.given and asked.tokenizer != first.tokenizer:
        names.discard("vocab_size")
    if first.size:  # which has a decay for each optimizer
        names.discard("weight_decay")
    return {name: first.values[name] for name in names}


def check_known(name: str, arms: list[Arm]) -> None:
    known = sorted({setting for arm in arms for setting in arm.cfg.values})
    if name.partition(".")[0] not in [*known, "per_optimizer"]:
        raise UserError(f"no arm has the setting {name!r}; {suggestion(name, known)}")


def uses(arm: Arm, name: str) -> bool:
    cfg = arm.cfg
    rule = optimizers.rule_for(cfg.optimizer, cfg.optimizer_args)
    setting, _, key = name.partition(".")
    if setting == "optimizer_args":
        return rule.takes(key)
    if setting not in cfg.values or name in optimizers.unused_settings(rule, cfg.optimizer_args):
        return False
    if name == "balance_rate":  # 0 turns off even a kind of balancing that takes no rate
        return hasattr(models.load(cfg.model).Model, "after_step")
    return any(name not in models.unused_settings(cfg.values) for cfg in arm.candidates())


def add_sweep(arms: list[Arm], sweep: str) -> None:
    # An arm's name may itself hold a colon or an equals sign.
    names = [part for arm in arms for part in (arm.name, *arm.name.split())]
    owner = max((name for name in names if sweep.startswith(f"{name}:")), key=len, default="")
    name, texts = name_and_values("--sweep", sweep.removeprefix(f"{owner}:"))
    if ":" in name:
        raise UserError(f"--sweep {sweep}: the arms are {', '.join(arm.name for arm in arms)}")
    if name in NEVER_SWEPT:
        raise UserError(f"--sweep takes any setting but {', '.join(dict.fromkeys(NEVER_SWEPT))}")
    check_known(name, arms)

    named = [arm for arm in arms if owner in ("", arm.name, *arm.name.split())]
    chosen = [arm for arm in named if uses(arm, name)]
    if not chosen:
        raise UserError(f"--sweep {sweep} would have no effect: no arm that it names uses {name}")
    for arm in chosen:
        values = arm.sweeps.setdefault(name, [])
        for value in map(literal, texts):
            if value not in values:
                values.append(value)
        if arm.n_swept > MOST:
            raise UserError(f"an arm's sweeps may have at most {MOST} values")


def check_comparable(arms: list[Arm]) -> None:
    cfgs = [arm.cfg for arm in arms]
    if any(
        cfg.init_from != "scratch" or not cfg.max_iters or not cfg.learning_rate for cfg in cfgs
    ):
        raise UserError("comparing needs init_from=scratch, max_iters > 0 and learning_rate > 0")
    for name in SHARED:
        if len({cfg.values.get(name) for cfg in cfgs}) > 1:
            raise UserError(f"the arms must share {name}: set it as a flag, or in a shared config")
    for a, b in combinations(arms, 2):
        if (a.cfg, a.sweeps) == (b.cfg, b.sweeps):
            raise UserError(f"{a.name} and {b.name} have the same settings: leave one out")


# ---- A table for each value of --across ----


def tables_across(request: Request) -> list[Table]:
    setting, texts = name_and_values("--across", request.options.across[0])
    if setting in NEVER_VARIED:
        raise UserError(f"--across takes any setting but {', '.join(NEVER_VARIED)}")
    if setting in request.flags:
        raise UserError(f"--across sets {setting}, so leave out --{setting}")
    if not 2 <= len(texts) <= MOST_VALUES:
        raise UserError(f"--across needs two values or more, and at most {MOST_VALUES}")
    if not any(isinstance(number_or_text(text), str) for text in texts):
        texts.sort(key=number_or_text)

    tables: list[Table] = []
    seen: list[list[Values]] = []
    for text in texts:
        label = f"{setting}={text}"
        with errors_at(label):
            arms = arms_at(request, setting, text)
            runs = [what_decides(arm.cfg, setting) for arm in arms]
        if runs in seen:
            twin = tables[seen.index(runs)].label
            hint = f", since other settings fix {', '.join(WORK)}" if setting == "size" else ""
            raise UserError(f"{twin} and {label} give the same runs{hint}: leave one out")
        seen.append(runs)
        tables.append(Table(arms, label, number_or_text(text)))
    return tables


def number_or_text(text: str) -> float | str:
    value = literal(text)
    return value if isinstance(value, int | float) and not isinstance(value, bool) else text


def arms_at(request: Request, setting: str, text: str) -> list[Arm]:
    """The value is read as a flag, so that whatever follows from it does."""
    arms = arms_for(request, {setting: text})
    linked = TOKENS_PER_STEP if setting in TOKENS_PER_STEP else (setting,)
    for name in {name for arm in arms for name in arm.sweeps}.intersection(linked):
        raise UserError(f"--sweep {name} would undo --across {setting}: leave one out")
    if not any(uses(arm, setting) for arm in arms):
        raise UserError(f"no arm uses {setting}")

    if setting in TOKENS_PER_STEP:
        for arm, plain in zip(arms, arms_for(request, {})):
            arm.cfg = with_tokens_of(plain.cfg, arm.cfg)
    elif not all(uses(arm, setting) for arm in arms):
        # AdamW, say, is the same at every momentum, so its runs serve for all.
        plains = arms_for(request, {})
        arms = [arm if uses(arm, setting) else plain for arm, plain in zip(arms, plains)]
    return arms


def with_tokens_of(plain: Config, cfg: Config) -> Config:
    """The settings without --across fix the tokens, so that adding a value changes no other."""
    tokens = plain.max_iters * plain.tokens_per_step
    exact_steps = tokens / cfg.tokens_per_step
    steps = max(1, round(exact_steps))
    if abs(steps / exact_steps - 1) > MOST_ROUNDING:
        multiple = math.lcm(plain.tokens_per_step, cfg.tokens_per_step) // plain.tokens_per_step
        raise UserError(
            f"the {tokens:,} tokens of every run make {exact_steps:.3g} steps, which is too far "
            f"from a whole number. Give a --max_iters that is a multiple of {multiple}"
        )
    warmup = max(1, round(plain.warmup_iters * steps / plain.max_iters))
    return changed(cfg, {"max_iters": steps, "warmup_iters": warmup if plain.warmup_iters else 0})


def what_decides(cfg: Config, setting: str) -> Values:
    """Two values can be written differently, be overridden, or give the same tokens."""
    values = checks.with_widths(cfg).values
    if setting == "size":
        return {name: values.get(name) for name in WORK}
    return values | dict.fromkeys(data_settings(cfg), dataset_of(cfg).fingerprint)
