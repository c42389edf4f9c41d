import multiprocessing
import os
import runpy
import signal
import subprocess
import sys
from contextlib import contextmanager
from pathlib import Path
from types import SimpleNamespace
from unittest.mock import patch

import pytest
import torch
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves

import nanokimi
from nanokimi import scale
from nanokimi.comparison import configure, options
from nanokimi.errors import Interrupted
from nanokimi.loader import top_level
from nanokimi.plugins import models, optimizers
from nanokimi.run import Run, checkpoint
from nanokimi.run.metrics import read_metrics
from nanokimi.run.resume import inherited_settings
from nanokimi.settings import checks, training
from train import Settings, train

ROOT = Path(__file__).parent.parent
k2 = top_level("model")  # the modules that a run uses, for tests that patch them
optimizer_py = top_level("optimizer")
TINY = dict(
    n_layer=2, n_head=2, n_embd=16, block_size=16, n_experts=4, batch_size=4, max_iters=6,
    warmup_iters=2, tokenizer="char", device="cpu", sample_tokens=0, quiet=True,
)  # fmt: skip

torch.set_num_threads(1)  # tiny tensors, and the other core has a test of its own


@pytest.fixture(autouse=True, scope="session")
def private_cache(tmp_path_factory):
    os.environ["NANOKIMI_CACHE"] = str(tmp_path_factory.mktemp("cache"))


@pytest.fixture(autouse=True)
def no_loss_plot(request, monkeypatch):
    """Drawing loss.png takes longer than a tiny run."""
    if not request.node.get_closest_marker("plots"):
        monkeypatch.setattr("nanokimi.run.report.plot_loss", lambda *_: None)


@pytest.fixture
def text(tmp_path):
    """A small text with something to learn."""
    path = tmp_path / "text.txt"
    path.write_text("".join(f"{n} times {n} is {n * n}.\n" for n in range(200)), encoding="utf-8")
    return path


@pytest.fixture
def tiny(text, tmp_path):
    """tiny(name, **changes): the settings of a run of a moment in tmp_path / name."""

    def settings(name="run", **changes):
        return configured(**TINY | {"dataset": text, "out_dir": tmp_path / name} | changes)

    return settings


@pytest.fixture
def fit(text, tmp_path, monkeypatch):
    """fit(**changes): nanokimi.fit of the same run, from tmp_path."""
    monkeypatch.chdir(tmp_path)

    def run(**changes):
        dataset = {} if "text" in changes else {"dataset": text}
        return nanokimi.fit(**TINY | dataset | changes)

    return run


@pytest.fixture
def clock(monkeypatch):
    """time.perf_counter() is clock.now, which only the test moves."""
    clock = SimpleNamespace(now=0.0)
    monkeypatch.setattr("time.perf_counter", lambda: clock.now)
    return clock


@pytest.fixture(scope="session")
def ranks(tmp_path_factory):
    """ranks[n](job, ...) runs a job on n ranks; ranks[1] is this process, with no torchrun."""
    from scale_worker import Group

    if sys.platform != "linux":
        pytest.skip("uses Linux's loopback device")
    groups = {size: Group(size, tmp_path_factory.mktemp("store")) for size in (2, 3)}
    yield {1: lambda job, *arguments: [job(*arguments)], **groups}
    for group in groups.values():
        group.close()


def configured(*configs, inherit=lambda _: {}, **flags):
    """The settings of these config files and flags, whatever the amount of text."""
    return checks.checked(training.configure(Settings, map(str, configs), flags, inherit))


def command(*configs, **flags):
    """The same, with those that an earlier run settles."""
    return configured(*configs, inherit=inherited_settings, **flags)


def world_of(cfg):
    return scale.join(cfg.part(scale.Machine), cfg.seed, cfg.batch_size * cfg.block_size)


def build_model(cfg, vocab_size):
    return models.build(cfg.values, vocab_size)


def build_optimizer(model, cfg):
    return optimizers.build(model, cfg.values)


def built(cfg):
    model = build_model(cfg, 20)
    return model, build_optimizer(model, cfg)


def edited_model(folder, *edits, original="model.py"):
    """folder / mine.py: model.py with each old text replaced by the new one after it."""
    source = (ROOT / original).read_text(encoding="utf-8")
    for old, new in zip(edits[::2], edits[1::2]):
        assert source.count(old) == 1, old
        source = source.replace(old, new)
    (folder / "mine.py").write_text(source, encoding="utf-8")
    return str(folder / "mine.py")


def edited_optimizer(folder, *edits):
    """The same for optimizer.py."""
    return edited_model(folder, *edits, original="optimizer.py")


def write(path, content):
    path = Path(path)
    path.parent.mkdir(parents=True, exist_ok=True)
    path.write_bytes(content.encode() if isinstance(content, str) else content)
    return path


def folder_of(run):
    """A run is given by its settings, by what fit returned, or by its folder."""
    return Path(getattr(run, "out_dir", getattr(run, "folder", run)))


def weights_of(run):
    return checkpoint.find(folder_of(run)).weights()


def lines_of(run):
    return read_metrics(folder_of(run))


def assert_same_weights(run, other, atol=0):
    torch.testing.assert_close(weights_of(run), weights_of(other), rtol=0, atol=atol)


def assert_same_run(run, other):
    assert_same_weights(run, other)
    ours, theirs = ([line | {"train_seconds": 0} for line in lines_of(x)] for x in (run, other))
    assert ours == theirs


@contextmanager
def each_step(action):
    """Training calls action(run, step) after each update, before it is logged and saved."""
    record = Run.record

    def acting(run, step, *rest):
        action(run, step)
        record(run, step, *rest)

    with patch.object(Run, "record", acting):
        yield


def stop(cfg, step, train=train, number=signal.SIGINT):
    """Train until Ctrl-C comes during this step. Returns the message."""
    signalling = each_step(lambda _, at: at == step and signal.raise_signal(number))
    with signalling, pytest.raises(Interrupted, match=f"saved step {step}") as stopped:
        train(cfg)
    return str(stopped.value)


def assert_resumes_exactly(cfg, train=train, number=signal.SIGINT):
    """Train cfg, and again beside it with a stop at step 3. Returns the last metrics."""
    last, steps = train(cfg), []
    parted = cfg.replace(out_dir=cfg.out_dir + "-parted")
    stop(parted, 3, train, number)
    with each_step(lambda _, step: steps.append(step)):
        train(parted.replace(init_from="resume"))
    assert steps[0] == 4  # starting again from 1 would give the same weights too
    assert_same_run(parted, cfg)
    return last


class Operations(TorchDispatchMode):
    """A context that lists torch's operations, each with its arguments and its results."""

    def __init__(self):
        super().__init__()
        self.seen = []

    def __torch_dispatch__(self, func, types, args=(), kwargs=None):
        result = func(*args, **kwargs or {})
        results = [x for x in tree_leaves(result) if torch.is_tensor(x)]
        self.seen.append(SimpleNamespace(func=func, args=args, results=results))
        return result


def contents(folder):
    return {path: path.read_bytes() for path in Path(folder).rglob("*") if path.is_file()}


def flags(**values):
    return [f"--{name}={value}" for name, value in values.items()]


def python(*arguments, cwd=None, env=None):
    """Another process, which finds this clone's nanokimi unless it has its own."""
    usual = {"OMP_NUM_THREADS": "1", "PYTHONPATH": str(ROOT)}
    return subprocess.run(
        [sys.executable, *arguments],
        cwd=cwd, env=os.environ | usual | (env or {}),
        capture_output=True, encoding="utf-8", timeout=300,
    )  # fmt: skip


def script(name, *arguments, **where):
    """Run a top-level script as a user would."""
    return python(ROOT / name, *arguments, **where)


def script_here(name, *arguments):
    """The same in this process, which has already spent seconds on importing torch."""
    with patch.object(sys, "argv", [str(ROOT / name), *map(str, arguments)]):
        runpy.run_path(sys.argv[0], run_name="__main__")


def forkserver():
    """For processes that start with torch imported."""
    context = multiprocessing.get_context("forkserver")
    torchs = ["torch._dynamo", "torch.distributed.checkpoint", "torch.distributed.fsdp"]
    context.set_forkserver_preload([*torchs, "pytest", "train"])
    return context


def arms_of(arguments):
    """Those that compare.py would make of this command line."""
    return configure.tables_for(Settings, *options.parse(arguments, ""))[0].arms


def optimizer_of(params, cfg):
    """The optimizer that the settings name, for these hidden matrices."""
    model = torch.nn.ModuleDict({"layer": torch.nn.Module()})
    for number, p in enumerate(params):
        model.layer.register_parameter(f"weight_{number}", p)
    return build_optimizer(model, cfg)
