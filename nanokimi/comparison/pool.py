"""Call functions in other processes, none of which outlives the call or the caller."""

import dataclasses
import io
import marshal
import multiprocessing
import os
import pickle
import signal
import sys
import threading
from collections.abc import Callable, Iterator
from concurrent.futures import FIRST_COMPLETED, Future, ProcessPoolExecutor, wait
from concurrent.futures.process import BrokenProcessPool
from contextlib import ExitStack, contextmanager
from multiprocessing.connection import Connection
from types import CodeType, FunctionType, ModuleType

import cloudpickle
from tqdm import tqdm

from nanokimi import loader
from nanokimi.errors import UserError

Calls = dict[str, Callable[[], None]]  # by name
RunAll = Callable[[Calls], Iterator[str]]  # which yields each name when its call has ended


@contextmanager
def workers(jobs: int) -> Iterator[RunAll]:
    """One job is this process itself, where a debugger works."""
    if jobs == 1:
        yield run_here
        return

    def run_all(calls: Calls) -> Iterator[str]:
        waiting = list(calls)
        running: dict[Future, str] = {}
        while waiting or running:
            while waiting and len(running) < jobs:
                name = waiting.pop(0)
                call = packed(calls[name])
                with spawning():
                    running[pool.submit(unpack_and_call, call)] = name
            for future in wait(running, return_when=FIRST_COMPLETED).done:
                future.result()
                yield running.pop(future)

    # Forking is not safe once torch has used threads or a GPU.
    spawn = multiprocessing.get_context("spawn")
    lifeline, our_end = spawn.Pipe(duplex=False)
    most = 61 if sys.platform == "win32" else jobs  # all that Windows can wait for
    pool = ProcessPoolExecutor(min(jobs, most), spawn, start_worker, (lifeline,))
    try:
        yield run_all
    except BrokenProcessPool:
        raise UserError(
            "a job's process died, perhaps for lack of memory. Go on with fewer --jobs"
        ) from None
    finally:
        our_end.close()
        pool.shutdown()


def run_here(calls: Calls) -> Iterator[str]:
    for name, call in calls.items():
        call()
        yield name


@contextmanager
def spawning() -> Iterator[None]:
    """A new worker must not run the user's script again, nor hear Ctrl-C while it starts."""
    with ExitStack() as stack:
        stack.callback(sys.modules.__setitem__, "__main__", sys.modules["__main__"])
        sys.modules["__main__"] = ModuleType("__main__")
        if sys.platform != "win32":
            mask = signal.pthread_sigmask(signal.SIG_BLOCK, [signal.SIGINT])
            stack.callback(signal.pthread_sigmask, signal.SIG_SETMASK, mask)
        yield


def start_worker(lifeline: Connection) -> None:
    def end_with_the_caller() -> None:
        multiprocessing.connection.wait([lifeline])  # until it is closed, as a kill does too
        os._exit(0)

    signal.signal(signal.SIGINT, signal.SIG_IGN)  # the caller answers Ctrl-C
    tqdm.set_lock(threading.RLock())  # its own is a semaphore, which os._exit would leave behind
    threading.Thread(target=end_with_the_caller, daemon=True).start()


def unpack_and_call(call: bytes) -> None:
    pickle.loads(call)()
    print(end="", flush=True)  # what a plug-in has printed


def packed(value: object) -> bytes:
    file = io.BytesIO()
    try:
        Pickler(file).dump(value)
    except (pickle.PicklingError, TypeError, RuntimeError) as error:
        raise UserError(f"a class cannot go to another process ({error}): use jobs=1") from None
    return file.getvalue()


class Pickler(cloudpickle.Pickler):
    """cloudpickle sends a class from a cell whole. Its base may be from a file that the loader
    ran, which a worker must run too, since it cannot import it."""

    def reducer_override(self, value: object) -> object:
        if value is dataclasses.MISSING:  # a copy of it would pass for a field's default
            return getattr, (dataclasses, "MISSING")
        if isinstance(value, CodeType):  # cloudpickle drops its file's name, which tracebacks need
            return marshal.loads, (marshal.dumps(value),)
        if isinstance(value, ModuleType) and value in loader.sources:
            return loader.load, (loader.sources[value].path,)
        if isinstance(value, type | FunctionType):
            module = sys.modules.get(value.__module__)
            name = value.__qualname__
            if module in loader.sources and getattr(module, name, None) is value:
                return getattr, (module, name)
        return super().reducer_override(value)
