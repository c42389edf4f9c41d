"""A run's settings, from config files and flags, an earlier run, and the time that it may take."""

import sys
from collections.abc import Iterable

from nanokimi import minutes, scale, small_text
from nanokimi.device import keep_freed_memory
from nanokimi.errors import UserError, plain_errors
from nanokimi.minutes import Train
from nanokimi.notes import muted, note
from nanokimi.once import one_command
from nanokimi.run import checkpoint, resume
from nanokimi.settings import Config, checks, split_arguments, training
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
    cfg = checks.checked(training.configure(cls, configs, flags, inherit, other_models))
    return small_text.adapted(cfg)


@one_command()
def load_settings(cls: type, configs: list[str], flags: Values, train: Train) -> Config:
    """In the result, minutes has become a size and a number of steps."""
    cfg = load(cls, configs, flags)
    if not cfg.minutes:
        return cfg

    def with_flags(**chosen: int) -> Config:
        with muted():  # the notes have been given above
            all_flags = flags | chosen | {"minutes": 0}
            return load(cls, configs, all_flags)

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
