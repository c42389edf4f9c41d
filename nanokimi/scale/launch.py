"""Under torchrun, several processes run one script. They should end with one message."""

import os
import sys
import time
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from datetime import timedelta
from typing import cast

import torch.distributed as dist

from nanokimi.errors import Interrupted, UserError

# The words in which gloo and NCCL say that another rank is gone.
PEER_LOST = ("closed by peer", "reset by peer", "Broken pipe", "remote process exited")
GRACE_SECONDS = 10  # how long a rank that is ending waits for the others

gloo_groups: list["dist.ProcessGroup"] = []
last_barriers: list["dist.Work"] = []


def under_torchrun() -> bool:
    return {"RANK", "WORLD_SIZE", "MASTER_ADDR"} <= os.environ.keys()


def check_environment() -> None:
    """torchrun sets all of these. A cluster's own launcher, or a stale shell, may not."""
    remedy = "start the job with torchrun or, for one process, unset RANK"
    for name in ("RANK", "WORLD_SIZE", "LOCAL_RANK", "LOCAL_WORLD_SIZE", "MASTER_PORT"):
        if not os.environ.get(name, "0").isdecimal():
            raise UserError(f"{name} must be a whole number, not {os.environ[name]!r}: {remedy}")
    if int(os.environ["RANK"]) >= int(os.environ["WORLD_SIZE"]):
        raise UserError(f"RANK must be below WORLD_SIZE: {remedy}")
    if "MASTER_PORT" not in os.environ and not dist.is_initialized():
        raise UserError(f"RANK, WORLD_SIZE and MASTER_ADDR are set, but not MASTER_PORT: {remedy}")


def connect(backend: str) -> "dist.ProcessGroup":
    """Join the default group, and return a second one for small messages, which stall no GPU."""
    if not dist.is_initialized():
        dist.init_process_group(backend)
        if backend == "gloo":
            gloo_groups.append(cast(dist.ProcessGroup, dist.group.WORLD))
    gloo_groups.append(cast(dist.ProcessGroup, dist.new_group(backend="gloo")))
    return gloo_groups[-1]


def disconnect() -> None:
    """Leave the job, with gloo's threads finished with Python.

    Such a thread frees a collective's tensors after the caller has gone on, and needs the GIL for
    that. If Python starts to exit meanwhile, the process aborts, and destroy_process_group does
    not stop the threads of a group that DDP or a mesh still refers to. A barrier waits for any
    freeing that has begun, and refers to all other work, so while we keep it no thread frees more.
    """
    if not dist.is_initialized():
        return
    options = dist.BarrierOptions()
    options.timeout = timedelta(seconds=GRACE_SECONDS)
    with suppress(RuntimeError):  # after a second Ctrl-C, the others may never come
        while gloo_groups:
            last_barriers.append(gloo_groups.pop().barrier(options))
            last_barriers[-1].wait()
    gloo_groups.clear()
    dist.destroy_process_group()


def torchrun_command() -> list[str]:
    """How to start these ranks again. With several nodes, each has its own line."""
    env = os.environ
    ranks_here = int(env.get("LOCAL_WORLD_SIZE", 1))
    nodes = int(env.get("GROUP_WORLD_SIZE", int(env["WORLD_SIZE"]) // ranks_here))
    command = ["torchrun", f"--nproc_per_node={ranks_here}"]
    if nodes > 1:
        command += [f"--nnodes={nodes}", f"--node_rank={env.get('GROUP_RANK', env['RANK'])}"]
        command += [f"--master_addr={env['MASTER_ADDR']}", f"--master_port={env['MASTER_PORT']}"]
    return command


@contextmanager
def main_process_reports() -> Iterator[None]:
    """Wrap a script's body, so that only the first rank of each node says why the job ends."""
    if not under_torchrun():
        yield
        return
    reports = os.environ.get("LOCAL_RANK", "0") == "0"
    try:
        yield
    except Interrupted:
        disconnect()
        if reports:  # if the others failed, torchrun would end this one in mid-sentence
            raise
    except (UserError, OSError):
        if not reports:  # if the first rank has met this error too, torchrun ends us meanwhile
            time.sleep(GRACE_SECONDS)
        raise
    except RuntimeError as error:
        if not any(words in str(error) for words in PEER_LOST):
            raise
        advice = "error: another rank has stopped. Go on from the last save with --init_from=resume"
        sys.exit(advice if reports else 1)
    else:
        disconnect()
