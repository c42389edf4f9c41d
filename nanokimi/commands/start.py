"""A run's settings, from config files and flags, an earlier run, and the time that it may take."""

from typing import TYPE_CHECKING

from nanokimi import settings
from nanokimi.commands import minutes, small_text
from nanokimi.commands.minutes import Train
from nanokimi.errors import UserError
from nanokimi.run import folder, resume
from nanokimi.settings.flags import SettingsDict
from nanokimi.settings.layers import Inherit
from nanokimi.util import sources
from nanokimi.util.notes import muted, note
from nanokimi.util.once import one_command

if TYPE_CHECKING:
    from train import Settings


def load(
    cls: type["Settings"],
    configs: list[str],
    flags: SettingsDict,
    inherit: Inherit = resume.inherited_settings,
) -> "Settings":
    return settings.load(cls, configs, flags, inherit, small_text.adapted)


def read_settings(cls: type["Settings"], about: str | None, train: Train) -> "Settings":
    configs, flags = settings.read_command_line(cls, about)
    return load_settings(cls, configs, flags, train)


@one_command()
def load_settings(
    cls: type["Settings"], configs: list[str], flags: SettingsDict, train: Train
) -> "Settings":
    """In the result, minutes has become a size and a number of steps."""
    sources.refuse_stale([sources.ROOT / f"{name}.py" for name in ("train", "model", "optimizer")])
    cfg = load(cls, configs, flags)
    if not cfg.minutes:
        return cfg

    def with_flags(**chosen: int) -> "Settings":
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
        saved = resume.saved_settings(folder.find_run(cfg.out_dir))
        return with_flags(max_iters=saved["max_iters"])

    minutes.check(cfg)
    chosen = minutes.choose(cfg.minutes, with_flags, train)
    if not cfg.quiet:
        how = "replace --minutes with" if "minutes" in flags else "add"
        words = [f"--{name}={value}" for name, value in chosen.items()]
        print(f"to repeat this run, {how} {' '.join(words)}", flush=True)
    return with_flags(**chosen)
