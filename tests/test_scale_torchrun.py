"""Whole jobs under torchrun, on loopback. NANOKIMI_FULL=1 runs all of them."""

import os
import re
import shlex
import signal
import socket
import subprocess
import sys
from pathlib import Path

import pytest
import torch
from conftest import ROOT, TINY, flags, weights_of
from scale_worker import LOOPBACK

from nanokimi.run import checkpoint, updates
from nanokimi.run.metrics import read_metrics
from train import train

pytestmark = pytest.mark.skipif(sys.platform != "linux", reason="uses Linux's loopback device")
full = pytest.mark.skipif(not os.environ.get("NANOKIMI_FULL"), reason="set NANOKIMI_FULL=1")

TRAIN = str(ROOT / "train.py")
# A flat schedule, so that a run that is cut short equals one that was planned so.
FLAT = dict(min_lr_fraction=1.0, log_interval=1, batch_size=5, qk_clip=0.3, eval_interval=0)
FLAT |= dict(dropout=0.0, weight_decay=0.03)  # or an endless run on a small text would get more
FLAT |= dict(inspect_interval=1)


@pytest.fixture
def torchrun(tmp_path):
    """torchrun(*arguments) starts an agent. Those of one test meet on one port."""
    with socket.socket() as probe:
        probe.bind(("127.0.0.1", 0))
        port = probe.getsockname()[1]
    where = ["--master_addr=127.0.0.1", f"--master_port={port}", "--local_addr=127.0.0.1"]
    agents = []

    def start(*arguments):
        command = [sys.executable, "-m", "torch.distributed.run", *where, *map(str, arguments)]
        env = dict(os.environ, **LOOPBACK, PYTHONPATH=str(ROOT))
        pipes = dict(stdout=subprocess.PIPE, stderr=subprocess.PIPE, text=True)
        agents.append(subprocess.Popen(command, cwd=tmp_path, env=env, **pipes))
        return agents[-1]

    yield start
    for agent in agents:
        agent.terminate()  # which it passes on to its ranks
        agent.wait()


@pytest.fixture
def settings(text):
    return lambda **changes: flags(**TINY | FLAT | dict(dataset=text, quiet=False) | changes)


def wait_for_step(agent, step):
    if not any(line.startswith(f"step {step}:") for line in agent.stdout):
        pytest.fail(agent.stderr.read())


def ranks_of(agent):
    return [*map(int, Path(f"/proc/{agent.pid}/task/{agent.pid}/children").read_text().split())]


def assert_as_on_one_process(run, tiny):
    saved = checkpoint.find(run)
    train(alone := tiny("alone", **FLAT, max_iters=saved.step))
    expected = weights_of(alone)
    torch.testing.assert_close(saved.weights(), expected, rtol=0, atol=1e-4)
    assert [line["step"] for line in read_metrics(run)] == [*range(1, saved.step + 1)]

    def spectra(folder):
        return {(x["step"], x["name"]): x["singular_values"] for x in updates.read(Path(folder))}

    assert len(updates.read(run)) == len(spectra(run)) > 0
    torch.testing.assert_close(spectra(run), spectra(alone.out_dir), rtol=0, atol=1e-3)


def test_ctrl_c_saves_and_one_rank_says_how_to_go_on(torchrun, settings, tiny, tmp_path):
    launcher = ["--nproc_per_node=2", "-m", "nanokimi", "train"]
    agent = torchrun(*launcher, *settings(max_iters=10**6, zero_stage=3))
    wait_for_step(agent, 1)
    agent.send_signal(signal.SIGINT)
    error = agent.communicate(timeout=120)[1]
    (run,) = (tmp_path / "out").iterdir()
    (command,) = re.findall("To continue:\n(.*)", error)
    resume = ["--init_from=resume", f"--out_dir=out/{run.name}"]
    assert shlex.split(command) == ["torchrun", *launcher, *resume]
    assert "[rank" not in error  # how torch marks a rank's traceback
    assert_as_on_one_process(run, tiny)
    if os.environ.get("NANOKIMI_FULL"):
        agent = torchrun(*launcher, *resume, f"--max_iters={checkpoint.find(run).step + 1}")
        assert "val loss" in agent.communicate(timeout=120)[0] and agent.returncode == 0


@full
@pytest.mark.parametrize("stage", [1, 3])
def test_two_nodes_are_one_job(torchrun, settings, tiny, tmp_path, stage):
    arguments = [TRAIN, *settings(out_dir="run", zero_stage=stage, sample_tokens=20)]
    nodes = [
        torchrun("--nnodes=2", f"--node_rank={node}", f"--nproc_per_node={size}", *arguments)
        for node, size in enumerate([2, 1])
    ]
    (first, error), (second, more) = (node.communicate(timeout=180) for node in nodes)
    assert [node.returncode for node in nodes] == [0, 0], error + more
    assert f"3, at ZeRO stage {stage}" in first and first.count("step 1:") == 1 and not second
    assert "Warning" not in error + more
    assert_as_on_one_process(tmp_path / "run", tiny)


@full
@pytest.mark.parametrize("victim", [0, 1])
def test_a_killed_rank_ends_the_job_and_loses_no_save(torchrun, settings, tiny, tmp_path, victim):
    endless = dict(out_dir="run", max_iters=10**6, checkpoint_interval=1, zero_stage=3)
    agent = torchrun("--nproc_per_node=2", TRAIN, *settings(**endless))
    wait_for_step(agent, 3)
    os.kill(ranks_of(agent)[victim], signal.SIGKILL)
    error = agent.communicate(timeout=120)[1]
    assert agent.returncode and "[rank" not in error
    assert "forcefully exiting" not in error  # torchrun did not have to kill the other
    assert (step := checkpoint.find(tmp_path / "run").step) >= 2
    train(tiny(**FLAT).replace(init_from="resume", max_iters=step + 1))
    assert_as_on_one_process(tmp_path / "run", tiny)


@full
@pytest.mark.parametrize("bad", [dict(n_layers=2), dict(learning_rate=1e12)], ids=str)
def test_an_error_is_said_once(torchrun, settings, bad):
    agent = torchrun("--nproc_per_node=2", TRAIN, *settings(**bad))
    error = agent.communicate(timeout=120)[1]
    assert agent.returncode and "[rank" not in error
    assert len(re.findall("^error: (there is no setting|training diverged)", error, re.M)) == 1


# Gloo's threads get the CPU last and the GIL seldom, as on a busy machine. Without the barrier of
# launch.disconnect, such a job aborts as Python exits.
STARVED = """
import atexit, os, pathlib, sys, torch
from nanokimi import scale

cores = sorted(os.sched_getaffinity(0))
os.sched_setaffinity(0, [cores[int(os.environ["RANK"]) % len(cores)]])
sys.setswitchinterval(1)
atexit.register(sum, range(10**7))  # keeps the GIL for a while, just before the end
with scale.main_process_reports():
    world = scale.join(scale.Machine(device="cpu"), 0, 64)
    for task in pathlib.Path("/proc/self/task").iterdir():
        if "pt_gloo" in (task / "comm").read_text():
            os.setpriority(os.PRIO_PROCESS, int(task.name), 19)
    group = torch.distributed.group.WORLD  # DDP and a device mesh keep it too
    world.each(lambda: None)
"""


@full
def test_a_finished_job_exits_cleanly_on_a_busy_machine(torchrun, tmp_path):
    (tmp_path / "job.py").write_text(STARVED)
    agent = torchrun("--nproc_per_node=2", "job.py")
    error = agent.communicate(timeout=120)[1]
    assert agent.returncode == 0, error
