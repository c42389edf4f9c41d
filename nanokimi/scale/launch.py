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


def torchrun_command() -> list[str]:
    """How to start these ranks again. With several nodes, each has its own line."""
    env, options = os.environ, []
    here = int(env.get("LOCAL_WORLD_SIZE", 1))
    if (nodes := int(env.get("GROUP_WORLD_SIZE", int(env["WORLD_SIZE"]) // here))) > 1:
        options = [f"--nnodes={nodes}", f"--node_rank={env.get('GROUP_RANK', env['RANK'])}"]
        options += [f"--master_addr={env['MASTER_ADDR']}", f"--master_port={env['MASTER_PORT']}"]
    return ["torchrun", f"--nproc_per_node={here}", *options]


@contextmanager
def one_voice() -> Iterator[None]:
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
