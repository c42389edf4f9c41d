"""loss.png while a run goes, `nanokimi plot`, and TensorBoard's files."""

import json
import shutil
from pathlib import Path

import pytest
from conftest import ROOT, command, lines_of

from data.folders import walk
from nanokimi import plot, plots
from nanokimi.errors import Diverged, UserError
from nanokimi.run import curves, report, watch
from train import train


def test_loss_png_is_redrawn_while_the_run_goes(tiny, monkeypatch):
    drawn = []
    monkeypatch.setattr(report, "plot_loss", lambda lines, path: drawn.append(lines[-1]["step"]))
    monkeypatch.setattr(watch, "SHORTEST_WAIT", 0)
    monkeypatch.setattr(watch, "DRAWING_FRACTION", float("inf"))
    train(tiny(log_interval=2))
    assert drawn == [1, 2, 4, 6]


def test_a_diverged_run_is_drawn_and_a_failed_drawing_costs_no_run(tiny, monkeypatch, capsys):
    monkeypatch.setattr(report, "plot_loss", lambda *_: 1 / 0)
    with pytest.raises(Diverged):
        train(tiny("diverges", learning_rate=1000))
    assert "could not write" in capsys.readouterr().err

    monkeypatch.setattr(watch, "SHORTEST_WAIT", 0)
    assert train(tiny(log_interval=1))["step"] == 6
    assert capsys.readouterr().err.count("could not write") == 1


def test_every_logged_number_gets_a_panel_and_names_stay_text(tmp_path):
    lines = [
        {"step": 1, "tokens": 8, "loss": 3.0, "$mine_": 5, "words": "no panel", "gone": None},
        {"step": 2, "tokens": 16, "loss": 2.0, "$mine_": None, "pair": [1, 2]},
        {"step": 3, "tokens": 24, "$mine_": 7, "many": [list(range(9)), [-1]], "val_loss": 1.5},
    ]
    figure = curves.draw({r"_$\x$": lines}, x="tokens")
    plots.save(figure, tmp_path / "loss.png")  # bad mathematics would fail here
    losses, mine, *_ = figure.axes
    assert [axes.get_title() for axes in figure.axes[1:]] == ["$mine_", "pair", "many"]
    assert losses.get_legend().get_texts()[0].get_text() == r"_$\x$: 1.500"
    assert [line.get_xydata().tolist() for line in losses.lines] == [[[8, 3], [16, 2]], [[24, 1.5]]]
    assert mine.lines[0].get_xydata().tolist() == [[8, 5], [24, 7]]


@pytest.fixture
def two_runs(tmp_path, monkeypatch):
    """Copies of the released run, and the figures that get drawn."""
    monkeypatch.chdir(tmp_path)
    for name in ("out/a/run", "out/b/run"):
        shutil.copytree(ROOT / "tests" / "format1", name)
    figures = []
    monkeypatch.setattr(plots, "save", lambda figure, path: figures.append(figure))
    return figures


def test_plot_lays_runs_over_each_other(two_runs):
    plot.main(["out/a/run", "out/b/run", "out/a", "--by=time"])
    axes = two_runs[0].axes[0]
    labels = [text.get_text().partition(":")[0] for text in axes.get_legend().get_texts()]
    assert labels == ["a/run", "b/run"] and "nats" in axes.get_ylabel()
    assert list(axes.lines[2].get_xdata()) == [x["train_seconds"] for x in lines_of("out/b/run")]


def test_plot_shows_bits_per_byte_where_the_tokens_differ(two_runs):
    config = Path("out/b/run/config.json")
    config.write_text(json.dumps(json.loads(config.read_text()) | {"tokenizer": "gpt2"}))
    plot.main(["out/a/run", "out/b/run"])
    axes = two_runs[0].axes[0]
    assert axes.lines[0].get_ydata()[-1] == lines_of(config.parent)[-1]["val_bpb"]
    assert "bits per byte" in axes.get_ylabel()


@pytest.mark.parametrize(
    "arguments, message",
    [
        (["out/c"], "no run in"),
        (["out/a/run", "--to=out/a/run/config.json"], r"\.png"),
        (["out/a/run", "--to=photo.png"], "did not draw it"),
    ],
)
def test_plot_refuses(two_runs, arguments, message):
    Path("photo.png").write_bytes(b"\x89PNG of a holiday")
    with pytest.raises(UserError, match=message):
        plot.main(arguments)
    assert not two_runs


def test_tensorboard_reads_each_line_once_and_only_this_runs(tiny):
    pytest.importorskip("tensorboard")
    from tensorboard.backend.event_processing.event_accumulator import EventAccumulator

    cfg = tiny(log_interval=2)
    run = Path(cfg.out_dir)
    train(cfg)
    for steps in (8, 10):  # first it is turned on late, and then it is resumed
        train(command(init_from="resume", out_dir=run, max_iters=steps, tensorboard=True))
    events = EventAccumulator(str(run)).Reload()
    lines = lines_of(run)
    assert [event.step for event in events.Scalars("loss")] == [1, 2, 4, 6, 8, 10]
    assert [e.value for e in events.Scalars("loss")] == pytest.approx([x["loss"] for x in lines])
    assert events.Scalars("expert_load/0/3")[0].value == lines[0]["expert_load"][0][3]
    assert not list(walk(run))  # it is no text, if the run lies in the dataset's folder

    (run / "events.out.tfevents.mine").touch()
    train(cfg.replace(overwrite=True))
    assert [path.name for path in run.glob("events*")] == ["events.out.tfevents.mine"]
