"""The wheel works from an unrelated folder."""

import os
import shutil
import subprocess
import sys
import zipfile

import pytest
import torch
from conftest import ROOT, TINY, flags, write

import nanokimi


@pytest.fixture(scope="module")
def wheel(tmp_path_factory):
    folder = tmp_path_factory.mktemp("wheel")
    skip = shutil.ignore_patterns(".*", "out", "build", "*.egg-info", "__pycache__", "*venv*")
    source = shutil.copytree(ROOT, folder / "source", ignore=skip)
    build = [sys.executable, "-m", "build", "--wheel", "--no-isolation", "--outdir", folder, source]
    subprocess.run(build, check=True, capture_output=True)
    return next(folder.glob("*.whl"))


def test_the_wheel_holds_all_the_source_under_one_name(wheel):
    names = {name for name in zipfile.ZipFile(wheel).namelist() if ".dist-info" not in name}
    inside = [*ROOT.glob("nanokimi/**/*.py"), ROOT / "nanokimi/inspection/page.html"]
    beside = [
        p for pattern in ("*.py", "data/**/*.py", "config/**/*.py") for p in ROOT.glob(pattern)
    ]
    expected = {p.relative_to(ROOT).as_posix() for p in inside}
    assert names == expected | {f"nanokimi/_repo/{p.relative_to(ROOT).as_posix()}" for p in beside}


def test_installed_it_works_in_an_unrelated_folder(wheel, tmp_path, text):
    site, work = tmp_path / "site", tmp_path / "work"
    install = ["-m", "pip", "install", "--no-deps", "--no-index", "--target", site, wheel]
    subprocess.run([sys.executable, *install], check=True, capture_output=True)
    write(work / "model.py", "raise SystemExit('the user has a model.py too')")

    def run(*command):
        env = os.environ | {"PYTHONPATH": str(site), "OMP_NUM_THREADS": "1"}
        done = subprocess.run(command, cwd=work, env=env, capture_output=True, text=True)
        assert done.returncode == 0, done.stderr
        return done.stdout

    command = shutil.which("nanokimi", path=site / "bin")
    run(command, "train", "config/shakespeare_quick.py", *flags(**TINY, dataset=text, rope_dim=4))
    assert len(run(command, "sample", "--prompt=12", "--max_new_tokens=9")) == 2 + 9 + 1
    assert sorted(path.name for path in work.iterdir()) == ["model.py", "out"]

    model = nanokimi.Kimi(nanokimi.ModelConfig(vocab_size=9))
    torch.save([model, nanokimi.create_optimizer(model)], work / "pickled.pt")
    write(work / "models/mine.py", "from model import Model, ModelConfig")
    (work / "data.py").write_text("theirs = True")
    program = f"""
import sys, data, inspect, nanokimi, nanokimi.run, torch
assert inspect.getfile(nanokimi.Muon).startswith({str(site)!r})
assert not {{"torch.distributed.fsdp", "torch.distributed.tensor"}} & set(sys.modules)
sys.modules.update(transformers=None, tokenizers=None)
assert torch.load("pickled.pt", weights_only=False)[0].config.vocab_size == 9
for name in ("k2", "models/mine.py"):
    trained = nanokimi.fit(**{TINY}, dataset={str(text)!r}, model=name)
    assert type(trained.model) is nanokimi.Kimi
    assert trained.generate("1", 3) and trained.evaluate({str(text)!r})
trained.export("exported")
assert callable(nanokimi.compare)
tokens = nanokimi.load_dataset({str(text)!r}).train
assert nanokimi.train_batch(tokens, block_size=8, rows=3, seed=0, step=1).shape == (3, 9)
assert sys.modules["data"].theirs and not {{"model", "train", "config"}} & set(sys.modules)
"""
    run(sys.executable, "-c", program)
