"""Under torchrun, several processes run one script. They should end with one message."""

import os
import sys
import time
from collections.abc import Iterator
from contextlib import contextmanager

import torch

from nanokimi.errors import Interrupted, UserError

LOST = ("closed by peer", "reset by peer", "Broken pipe", "remote process exited")  # gloo and NCCL
PATIENCE = 10  # seconds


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
    if "MASTER_PORT" not in os.environ and not torch.distributed.is_initialized():
        raise UserError(f"RANK, WORLD_SIZE and MASTER_ADDR are set, but not MASTER_PORT: {remedy}")


def connect(backend: str) -> None:
    torch.distributed.init_process_group(backend)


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
    follower = os.environ.get("LOCAL_RANK", "0") != "0"
    try:
        yield
    except Interrupted:
        leave()
        if not follower:  # a failing status would have torchrun end the speaker mid-sentence
            raise
    except (UserError, OSError):
        if follower:  # if the first rank has met this error too, torchrun ends us meanwhile
            time.sleep(PATIENCE)
        raise
    except RuntimeError as error:
        if not any(words in str(error) for words in LOST):
            raise
        advice = "error: another rank has stopped. Go on from the last save with --init_from=resume"
        sys.exit(1 if follower else advice)
    else:
        leave()


def leave() -> None:
    if torch.distributed.is_initialized():
        torch.distributed.destroy_process_group()
