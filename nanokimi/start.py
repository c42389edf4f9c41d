"""A run's settings, from config files and flags, an earlier run, the text and the time."""

import sys
from collections.abc import Collection, Iterable
from contextlib import suppress
from dataclasses import replace

from nanokimi import minutes, scale
from nanokimi.device import keep_freed_memory
from nanokimi.errors import UserError, plain_errors
from nanokimi.loader import top_level
from nanokimi.minutes import Train
from nanokimi.notes import muted, note
from nanokimi.once import one_command
from nanokimi.plugins import optimizers
from nanokimi.run import checkpoint, resume
from nanokimi.settings import Config, checks, sizes, split_arguments, training
from nanokimi.settings.flags import HELP
from nanokimi.settings.schema import Values, describe


def main(cls: type, about: str | None, train: Train) -> None:
    """train.py as a command. `cls` is its Settings."""
    keep_freed_memory()
    with plain_errors(), scale.main_process_reports():
        train(load_settings(cls, *command_line(cls, about), train))


def command_line(cls: type, about: str | None) -> tuple[list[str], Values]:
    arguments = [word for word in sys.argv[1:] if word not in HELP]
    configs, flags = split_arguments(arguments, cls, *cls.groups)  # type: ignore[attr-defined]
    if HELP & set(sys.argv):
        print(f"{about}\n{describe(training.configure(cls, configs, flags).schema)}")
        sys.exit()
    return configs, flags


@one_command()
def load(
    cls: type,
    configs: list[str],
    flags: Values,
    inherit: training.Inherit = resume.inherited_settings,
    other_models: Iterable[str] = (),
) -> Config:
    """For one of several runs that are to be alike, so the speedrun model is treated as K2 is."""
    cfg = checks.checked(training.configure(cls, configs, flags, inherit, other_models))
    return for_its_text(cfg, hidden={"ngram_resets"})


def load_alone(cls: type, configs: list[str], flags: Values) -> Config:
    """For a single run, so the speedrun model gets a shape and a table of its own."""
    cfg = checks.checked(training.configure(cls, configs, flags, resume.inherited_settings))
    return for_its_text(cfg)


def free_settings(cfg: Config) -> set[str]:
    """Those that the run has a use for, and has not been given."""
    rule = optimizers.rule_for(cfg.optimizer, cfg.optimizer_args)
    unused = optimizers.unused_settings(rule, cfg.optimizer_args)
    left_to_the_optimizer = sizes.RATES if rule.finds_its_rate else ()
    return cfg.values.keys() - {*cfg.given, *unused, *left_to_the_optimizer}


def for_its_text(cfg: Config, hidden: Collection[str] = ()) -> Config:
    """With what the rule chooses, and a remark on that for the run's opening lines."""
    if cfg.init_from == "resume":
        return cfg
    data = top_level("data")

    def n_tokens(settings: Values) -> int:
        inherited = None if cfg.init_from == "scratch" else checkpoint.find(cfg.init_from).tokenizer
        reading = replace(cfg, values=settings).part(data.DataSettings)
        return len(data.dataset_for(reading, inherited).train)  # the cache keeps them for the run

    with suppress(UserError), muted():  # the run will meet the same errors and give the notes
        n_bytes = data.training_bytes(cfg.part(data.DataSettings))
        shown = {name: value for name, value in cfg.values.items() if name not in hidden}
        chosen = sizes.choose(shown, free_settings(cfg), sizes.Text(n_bytes, n_tokens))
        if chosen:
            listed = ", ".join(f"{name}={value}".replace(" ", "") for name, value in chosen.items())
            purpose = "to train" if cfg.init_from == "scratch" else "to fine-tune"
            amount = f"{n_bytes:,} bytes" if n_bytes else "these tokens"
            return cfg.replace(**chosen).remarked("chosen", f"{purpose} on {amount}: {listed}")
    return cfg


@one_command()
def load_settings(cls: type, configs: list[str], flags: Values, train: Train) -> Config:
    """In the result, minutes has become a size and a number of steps."""
    cfg = load_alone(cls, configs, flags)
    if not cfg.minutes:
        return cfg

    def with_flags(**chosen: int) -> Config:
        with muted():  # the notes have been given above
            all_flags = flags | chosen | {"minutes": 0}
            return load_alone(cls, configs, all_flags)

    if "max_iters" in flags:
        if "minutes" in flags:
            raise UserError("minutes chooses max_iters: give one of the two")
        note("no effect: minutes (with the flag max_iters)")
        return with_flags()
    if cfg.init_from == "resume":  # so the first command, with this flag added, goes on
        note("no effect: minutes (with init_from=resume, the run keeps its steps)")
        saved = resume.saved_settings(checkpoint.find_run(cfg.out_dir))
        return with_flags(max_iters=saved["max_iters"])

    minutes.check(cfg)
    chosen = minutes.choose(cfg.minutes, with_flags, train)
    if not cfg.quiet:
        how = "replace --minutes with" if "minutes" in flags else "add"
        words = [f"--{name}={value}" for name, value in chosen.items()]
        print(f"to repeat this run, {how} {' '.join(words)}", flush=True)
    return with_flags(**chosen)
