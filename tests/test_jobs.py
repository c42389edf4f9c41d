"""compare.py --jobs, with real processes. One that trains takes seconds to start."""

import json
import os
import signal
import subprocess
import sys
import threading
import time
from functools import partial

import psutil
import pytest
from conftest import ROOT, TINY, python

from nanokimi.comparison import pool
from nanokimi.errors import UserError

# As in a notebook: classes in __main__, no guard, and a ModelConfig that only stands beside.
SCRIPT = """
import dataclasses, json, sys, torch
import nanokimi
from nanokimi.loader import top_level

print("the script runs")
top_level("compare").EXTRA_TRIALS = 0
top_level("compare").report.figure.pictures = lambda _: {}
SHARE = 0.5

@dataclasses.dataclass(kw_only=True)
class ModelConfig(nanokimi.ModelConfig):
    gains: list = dataclasses.field(default_factory=lambda: [1.0])

class Mine(torch.nn.Module):
    def __init__(self, config):
        super().__init__()
        self.inner = nanokimi.Kimi(config)
        self.inner.embed.weight.data *= config.gains[0]

    def forward(self, idx, targets=None):
        return self.inner(idx, targets)

class Part(nanokimi.Muon):
    def orthogonalize(self, stack, group):
        return super().orthogonalize(stack, group) * SHARE

for jobs in (2, 1):
    settings = dict(model=Mine, gains=[3.0], optimizers=[Part], trials=3, seeds=1, jobs=jobs)
    nanokimi.compare(**json.loads(sys.argv[1]), **settings, out_dir=f"jobs{jobs}")
"""


def test_classes_of_a_script_without_a_guard_give_the_same_losses_on_any_jobs(text, tmp_path):
    (tmp_path / "script.py").write_text(SCRIPT)
    settings = TINY | dict(dataset=str(text), n_layer=1, max_iters=3)
    done = python("script.py", json.dumps(settings), cwd=tmp_path)
    assert done.returncode == 0 and "Warning" not in done.stderr, done.stderr
    assert done.stdout.count("the script runs") == 1

    losses = []
    for jobs in (2, 1):
        (arm,) = json.loads((tmp_path / f"jobs{jobs}/results.json").read_bytes())["arms"]
        losses.append([run["loss"] for run in arm["tuning"] + arm["finals"]])
        assert arm["finals"][0]["jobs"] == jobs
    assert losses[0] == losses[1] and len(set(losses[0])) == 4
    assert next(tmp_path.glob("jobs2/runs/*/code/classes/Part.py")).read_text() == SCRIPT
    assert "optimizers=[Part]" in (tmp_path / "jobs2/report.md").read_text(encoding="utf-8")


def workers_of(process):
    return [child for child in process.children() if "spawn_main" in " ".join(child.cmdline())]


def wait_until(condition):
    for _ in range(1200):
        if condition():
            return
        time.sleep(0.05)
    pytest.fail("it never happened")


def is_gone(process):
    try:
        return process.status() == psutil.STATUS_ZOMBIE
    except psutil.NoSuchProcess:
        return True


@pytest.mark.parametrize(
    "failing, error, message",
    [(partial(int, "x"), ValueError, "invalid literal"), (partial(os._exit, 1), UserError, "died")],
)
def test_a_failing_call_ends_the_others(failing, error, message):
    with pytest.raises(error, match=message), pool.workers(2) as run_all:
        assert sorted(run_all({"a": int, "b": int, "c": int})) == ["a", "b", "c"]
        started = workers_of(psutil.Process())
        list(run_all({"long": partial(time.sleep, 1000), "failing": failing}))
    assert started and all(map(is_gone, started))


def test_what_cannot_go_to_another_process_is_refused():
    with pytest.raises(UserError, match="jobs=1"), pool.workers(2) as run_all:
        list(run_all({"a": threading.Lock().locked}))


WAITING = """
import os, pathlib, time
from nanokimi.comparison import pool

def wait():
    pathlib.Path(f"{os.getpid()}.started").touch()
    time.sleep(1000)

try:
    with pool.workers(3) as run_all:
        list(run_all({"a": wait, "b": wait, "idle": int}))
except KeyboardInterrupt:
    pass
"""


@pytest.mark.skipif(os.name == "nt", reason="it signals a group of processes")
@pytest.mark.parametrize("how", ["ctrl-c", "kill"])
def test_no_worker_outlives_its_caller(tmp_path, how):
    caller = psutil.Popen(
        [sys.executable, "-c", WAITING],
        cwd=tmp_path, env=os.environ | {"PYTHONPATH": str(ROOT)}, stderr=subprocess.PIPE,
        start_new_session=True, preexec_fn=partial(signal.signal, signal.SIGINT, signal.SIG_DFL),
    )  # fmt: skip
    try:
        wait_until(lambda: len(list(tmp_path.glob("*.started"))) == 2)
        workers = workers_of(caller)
        if how == "kill":
            caller.kill()
        else:
            os.killpg(caller.pid, signal.SIGINT)
        wait_until(lambda: all(map(is_gone, [caller, *workers])))
    finally:
        if not is_gone(caller):
            caller.kill()
    assert len(workers) >= 2 and b"Traceback" not in caller.communicate()[1]
