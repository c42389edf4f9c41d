import os
import subprocess
import sys
from pathlib import Path

import pytest
import torch

from nanokimi.loader import top_level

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


def configured(*configs, inherit=lambda _: {}, **flags):
    """The settings of these config files and flags, whatever the amount of text."""
    from nanokimi.settings import checks, training
    from train import Settings

    return checks.checked(training.configure(Settings, map(str, configs), flags, inherit))


def command(*configs, **flags):
    """The same, with those that an earlier run settles."""
    from nanokimi.run.resume import inherited_settings

    return configured(*configs, inherit=inherited_settings, **flags)


def world_of(cfg):
    from nanokimi import scale

    return scale.join(cfg.part(scale.Machine), cfg.seed, cfg.batch_size * cfg.block_size)


def build_model(cfg, vocab_size):
    from nanokimi.plugins import models

    return models.build(cfg.values, vocab_size)


def build_optimizer(model, cfg):
    from nanokimi.plugins import optimizers

    return optimizers.build(model, cfg.values)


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


def weights_of(run):
    from nanokimi.run import checkpoint

    return checkpoint.find(run).weights()


def contents(folder):
    return {path: path.read_bytes() for path in Path(folder).rglob("*") if path.is_file()}


def flags(**values):
    return [f"--{name}={value}" for name, value in values.items()]


def script(name, *arguments, cwd=None, env=None):
    """Run a top-level script as a user would."""
    return subprocess.run(
        [sys.executable, str(ROOT / name), *arguments],
        cwd=cwd, env={**os.environ, "OMP_NUM_THREADS": "1", **(env or {})},
        capture_output=True, encoding="utf-8", timeout=300,
    )  # fmt: skip


def arms_of(arguments):
    """Those that compare.py would make of this command line."""
    from nanokimi.comparison import configure, options
    from train import Settings

    return configure.tables_for(Settings, *options.parse(arguments, ""))[0].arms


def optimizer_of(params, cfg):
    """The optimizer that the settings name, for these hidden matrices."""
    model = torch.nn.ModuleDict({"layer": torch.nn.Module()})
    for number, p in enumerate(params):
        model.layer.register_parameter(f"weight_{number}", p)
    return build_optimizer(model, cfg)
