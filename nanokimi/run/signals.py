"""Stopping on Ctrl-C: the step finishes first, so that what is saved is whole."""

import signal
import sys
import threading
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager
from pathlib import Path
from types import FrameType

from nanokimi.errors import shell_command
from nanokimi.plugins import given
from nanokimi.plugins.optimizers import is_others_code
from nanokimi.scale import launch
from nanokimi.settings import Config


def stop_signals() -> list[signal.Signals]:
    numbers = [signal.SIGINT, signal.SIGTERM]
    # A closed terminal's, on systems that have it, unless nohup has turned it off.
    if hasattr(signal, "SIGHUP") and signal.getsignal(signal.SIGHUP) != signal.SIG_IGN:
        numbers.append(signal.SIGHUP)
    return numbers


@contextmanager
def handled_by(handler: Callable[[int, FrameType | None], None]) -> Iterator[None]:
    with ExitStack() as stack:
        if threading.current_thread() is threading.main_thread():
            for number in stop_signals():
                previous = signal.signal(number, handler)
                stack.callback(signal.signal, number, previous)
        yield


def resume_command(cfg: Config, run: Path) -> str:
    plugins = {}
    if is_others_code(cfg.optimizer):
        plugins["optimizer"] = cfg.optimizer
    if cfg.model.endswith(".py") or given.is_class(cfg.model):
        plugins["model"] = cfg.model
    values = {"init_from": "resume", "out_dir": str(run), **plugins}
    if "ipykernel" in sys.modules or any(map(given.is_class, plugins.values())):
        arguments = [f"{name}={as_python(x)}" for name, x in values.items()]
        return f"nanokimi.fit({', '.join(arguments)})"
    return shell_command([*program(), *(f"--{name}={x}" for name, x in values.items())])


def as_python(value: str) -> str:
    return value.removeprefix(given.PREFIX) if given.is_class(value) else repr(value)


def program() -> list[str]:
    """How training was started."""
    main = getattr(getattr(sys.modules["__main__"], "__spec__", None), "name", "")
    is_script = sys.argv[0].endswith("train.py") and main != "train"
    if launch.under_torchrun():
        started = [sys.argv[0]] if is_script else ["-m", "nanokimi", "train"]
        return [*launch.torchrun_command(), *started]
    return ["python", sys.argv[0]] if is_script else ["nanokimi", "train"]
