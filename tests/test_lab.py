"""docs/lab.ipynb: a shortened copy runs, and the stored one is fit to read.

`python tests/test_lab.py` runs the whole lab, and stores its outputs. Then read the answers again.
"""

import json
import re
from tempfile import TemporaryDirectory

import matplotlib.pyplot as plt
import pytest
import torch
from conftest import ROOT

from nanokimi.loader import top_level

LAB = ROOT / "docs" / "lab.ipynb"
CELLS = json.loads(LAB.read_text(encoding="utf-8"))["cells"]
CODE = [cell for cell in CELLS if cell["cell_type"] == "code"]
N_PLOTS = 7


def test_a_shortened_copy_runs(text, tmp_path, monkeypatch, capsys):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr(top_level("compare"), "EXTRA_TRIALS", 0)  # so short a run has no best rate
    plt.switch_backend("agg")
    plots = []

    def show():
        plots.append(plt.gcf().axes)
        plt.close()

    monkeypatch.setattr(plt, "show", show)
    lab = {"__name__": "lab"}
    for cell in CODE:
        source = "".join(cell["source"])
        exec(source.replace("tau = 30", "tau = 0.5"), lab)  # low enough to act at once
        if "parameters" in cell["metadata"].get("tags", []):
            lab["SETTINGS"] |= dict(dataset=str(text), max_iters=5, warmup_iters=2, batch_size=2)
            lab |= dict(RATES=[0.02], SEEDS=[1], VAL_ROWS=4, EFFORT=dict(trials=3, seeds=1))

    # The loop is train.py's, and its Newton-Schulz is optimizer.py's.
    torch.testing.assert_close(lab["mine"].model.state_dict(), lab["fitted"].model.state_dict())
    assert "agrees with the library" in capsys.readouterr().out

    # Each exercise's change reaches the training.
    losses = {lab[name].by_seed.item() for name in ("baseline", "fewer", "exact", "unshared")}
    assert len(losses) == 4
    assert lab["peaks"]["provoked, with QK-Clip"] < lab["peaks"]["provoked"]
    unbalanced, balanced = lab["shares"].values()
    assert not torch.equal(unbalanced, balanced)
    assert len({arm["loss"] for arm in lab["results"]["arms"]}) == 3

    assert len(plots) == N_PLOTS
    assert all(row[0].get_ylabel() and all(axes.get_xlabel() for axes in row) for row in plots)


def test_it_is_stored_as_one_clean_run():
    assert [cell["execution_count"] for cell in CODE] == list(range(1, len(CODE) + 1))
    outputs = [output for cell in CODE for output in cell["outputs"]]
    assert not any(output["output_type"] == "error" for output in outputs)
    assert sum("image/png" in output.get("data", {}) for output in outputs) == N_PLOTS
    printed = "".join("".join(output.get("text", [])) for output in outputs)
    assert not re.search(r"(?<![\w.])/\w+/|\b[A-Z]:\\", printed)  # someone's absolute path
    assert LAB.stat().st_size < 300_000


@pytest.mark.parametrize("target", sorted(set(re.findall(r"\]\((\S+?)\)", json.dumps(CELLS)))))
def test_its_links_lead_to_a_page(target):
    assert (LAB.parent / target).is_file()


if __name__ == "__main__":
    import nbclient
    import nbformat

    notebook = nbformat.read(LAB, as_version=4)
    with TemporaryDirectory() as folder:
        nbclient.execute(notebook, cwd=folder, coalesce_streams=True, record_timing=False)
    nbformat.write(notebook, LAB)
