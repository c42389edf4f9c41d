"""nanokimi from Python: `fit` trains a run, `load` opens one, and both give a TrainedModel."""

import json
import math
import os
import threading
from collections.abc import Iterable, Iterator, Mapping, Sequence
from contextlib import AbstractContextManager, contextmanager, nullcontext, suppress
from copy import deepcopy
from dataclasses import replace
from functools import partial
from pathlib import Path
from types import SimpleNamespace
from typing import TYPE_CHECKING

import torch
from torch import Tensor, nn

from nanokimi import export, inspection, plots, scale, start
from nanokimi.device import pick_device
from nanokimi.errors import UserError
from nanokimi.files import progress
from nanokimi.loader import top_level
from nanokimi.notes import muted
from nanokimi.once import one_command
from nanokimi.plugins import given, models
from nanokimi.run import code, curves, folder, probe, resume
from nanokimi.run.changes import load_run
from nanokimi.run.checkpoint import Checkpoint, find_run
from nanokimi.run.metrics import Metrics, read_metrics
from nanokimi.settings import Config
from nanokimi.settings import load as load_settings
from nanokimi.settings.checks import check_ranges

if TYPE_CHECKING:
    from matplotlib.figure import Figure

    from data import Tokenizer

EVALUATED_AT_ONCE = 2**18  # tokens, which bounds the memory for a text of any length
TURN = threading.RLock()  # of whatever draws from torch's generator


class TrainedModel:
    """A run's model and tokenizer. `metrics` has the lines of its metrics.jsonl."""

    def __init__(self, saved: Checkpoint, model: nn.Module) -> None:
        self.folder: Path = saved.run
        self.step = saved.step
        self.model = model
        self.tokenizer: Tokenizer = top_level("data").Tokenizer.from_dict(saved.tokenizer)
        self.metrics: list[Metrics] = read_metrics(saved.run)
        self.settings: dict = saved.settings
        self._saved = saved

    def __repr__(self) -> str:
        return f"<TrainedModel of {self.folder}, at step {self.step}>"

    def generate(
        self,
        prompt: str = "",
        max_new_tokens: int = 500,
        *,
        temperature: float = 0.8,
        top_k: int = 0,
        top_p: float = 1.0,
        repetition_penalty: float | None = None,
        seed: int | None = None,
        use_cache: bool = True,
    ) -> str:
        """The prompt and its continuation. Without a seed, each call draws anew."""
        sample = top_level("sample")
        values = dict(
            prompt=prompt,
            max_new_tokens=max_new_tokens,
            temperature=temperature,
            top_k=top_k,
            top_p=top_p,
            repetition_penalty=repetition_penalty,
            use_cache=use_cache,
            seed=seed or 0,
        )
        cfg = load_settings(sample.SampleSettings, [], values)
        check_ranges(vars(cfg))
        saved = self._saved
        with TURN, nullcontext() if seed is None else own_generators():
            if seed is not None:
                torch.manual_seed(cfg.seed)
            pieces = sample.continuation(
                self.model.eval(), self.tokenizer, cfg, saved.start_token, saved.is_list
            )
            return prompt + "".join(pieces)

    def evaluate(
        self,
        path: str | Path,
        *,
        encoding: str = "auto",
        text_field: str = "text",
        documents: str = "auto",
    ) -> dict[str, float]:
        """val_loss and val_bpb over the whole of a text, scored as the run's own was."""
        train = top_level("train")
        documents = self._documents() if documents == "auto" else documents
        data = top_level("data").all_tokens(
            str(path), self.tokenizer, encoding, text_field, documents
        )
        tokens = data.val
        if len(tokens) < 2:
            raise UserError(f"{path} has {len(tokens)} token(s), and a loss needs two or more")
        block_size = models.config_values(self.model)["block_size"]
        device = str(next(self.model.parameters()).device).replace("mps:0", "mps")
        tokens_per_pass = self.settings["batch_size"] * block_size
        world = scale.World(scale.Machine(device=device), seed=0, tokens_per_pass=tokens_per_pass)

        evaluate = partial(train.evaluate, overlap=self.settings["eval_overlap"])
        nats = 0.0
        n_bytes = 0
        stride = math.ceil(EVALUATED_AT_ONCE / block_size) * block_size
        with progress("evaluating", len(tokens) - 1, unit="tokens") as bar:
            for offset in range(0, len(tokens) - 1, stride):
                part = tokens[offset : offset + stride + 1]
                result = evaluate(self.model, replace(data, val=part), world, block_size)
                nats += result["val_loss"] * (len(part) - 1)
                n_bytes += data.n_bytes(part[1:])
                bar.update(len(part) - 1)
        self.model.eval()
        bits = nats / math.log(2)
        return {"val_loss": nats / (len(tokens) - 1), "val_bpb": bits / max(1, n_bytes)}

    def _documents(self) -> str:
        """How to cut another text, so that end-of-text means what it meant in training."""
        if self._saved.reads_lines:
            return "lines"
        return "whole" if self._saved.start_token is None else self.settings["documents"]

    def plot(self) -> "Figure":
        """The run's curves, as in its loss.png."""
        figure = curves.draw({"validation": self.metrics})
        vars(figure)["_repr_png_"] = partial(plots.png, figure)  # a notebook needs no pyplot then
        return figure

    def attention(self, prompt: str) -> Tensor:
        """(layers, heads, T, T): row i has the weights with which token i reads each token."""
        tokens = inspection.encode(self._saved, self.tokenizer, prompt)
        block_size = models.config_values(self.model)["block_size"]
        if not 1 <= len(tokens) <= block_size:
            raise UserError(f"the prompt must have 1 to {block_size} tokens, not {len(tokens):,}")
        return inspection.attention(self.model, tokens, inspection.window_of(self._saved))

    def inspect(self, prompt: str = "", *, to: str | Path = "") -> inspection.Page:
        """The page of `nanokimi inspect`, which a notebook shows inline. `to` also saves it."""
        page = inspection.render(self._saved, self.model, self.tokenizer, prompt, self._validation)
        if to:
            page.save(Path(to).expanduser())
        return page

    def _validation(self, n_tokens: int) -> list[int]:
        """Its first tokens, or none if the text is no longer the one that the run knew."""
        saved = self._saved
        dataset = resume.found_again(self.settings["dataset"], saved)
        cfg = SimpleNamespace(**self.settings | {"dataset": dataset})
        with suppress(UserError), muted():
            data = top_level("data").dataset_for(cfg, saved.tokenizer, saved.meta["data"])
            return data.val[:n_tokens].tolist()
        return []

    def export(self, to: str | Path) -> None:
        """As `nanokimi export`, of this model, whatever has become of its folder."""
        target = export.destination_for(os.fspath(to), self.folder)
        model = deepcopy(self.model).to("cpu", torch.float32)
        logits = probe.of_model(model, self.tokenizer.vocab_size, self.settings["block_size"])
        export.write(self._saved, model.state_dict(), logits, target)


def load(
    run_folder: str | Path = "",
    checkpoint: str = "best",
    *,
    model: str | Path | type[nn.Module] = "",
    device: str = "cpu",
    accept_code_change: bool = False,
) -> TrainedModel:
    """Without a folder, the newest run under out/. `model` is as in sample.py, or a class."""
    if not isinstance(run_folder, str | os.PathLike):
        kind = type(run_folder).__name__
        raise UserError(f"load takes a run's folder, not a {kind}: fit's result has it as .folder")
    with TURN, given.for_one_call():
        name = str(named("model", model))
        saved, module = load_run(run_folder, checkpoint, name, accept_code_change)
    return TrainedModel(saved, module.to(pick_device(str(device))))


def fit(*config_files: str | Path, **settings: object) -> TrainedModel:
    """Train as `train.py CONFIG.py ... --name=value ...` does, and load the best checkpoint.

    `text` may be a string or a list of documents, and `model` and `optimizer` may be classes.
    """
    train = top_level("train")
    configs = list(map(str, config_files))
    with like_a_new_process():
        cfg = start.load_settings(train.Settings, configs, as_flags(settings), train.train)
        with run_folder_for(cfg) as run:
            train.train(cfg.replace(out_dir=run))
        return load(run, model=cfg.model, accept_code_change=cfg.accept_code_change)


def compare(*config_files: str | Path, **settings: object) -> dict:
    """Compare as compare.py does, and return what results.json holds.

    `optimizers`, `models` and `variants` are lists, and the first two may hold classes. `sweep`
    and `across` are dicts, as in {"weight_decay": [0, 0.1]}.
    """
    words = list(map(str, config_files))
    with like_a_new_process():
        for name, value in as_flags(settings).items():
            if name in ("sweep", "across") and isinstance(value, Mapping):
                words += [f"--{name}={key}={listed(key, values)}" for key, values in value.items()]
            elif name in ("optimizers", "models", "variants"):
                words.append(f"--{name}={listed(name.removesuffix('s'), value)}")
            elif name == "speedup":
                words.append("--speedup" if value else "--no-speedup")
            else:
                words.append(f"--{name}={value}")
        return top_level("compare").compare(words, as_call(config_files, settings))


def as_call(config_files: Iterable[str | Path], settings: dict[str, object]) -> str:
    """How to call `compare` again. A class, and the text, are there by name."""

    def spelled(value: object) -> str:
        if isinstance(value, list | tuple) and any(isinstance(item, type) for item in value):
            return f"[{', '.join(map(spelled, value))}]"
        if isinstance(value, type):
            return value.__name__
        return repr(os.fspath(value) if isinstance(value, os.PathLike) else value)

    keywords = [f"{n}={'text' if n == 'text' else spelled(x)}" for n, x in settings.items()]
    return f"nanokimi.compare({', '.join([*map(spelled, config_files), *keywords])})"


def as_flags(settings: dict[str, object]) -> dict[str, object]:
    """With a file for the text, and a name for each class."""
    flags = {name: named(name, value) for name, value in settings.items()}
    text = flags.pop("text", None)
    if text is None:
        return flags
    if "dataset" in flags:
        raise UserError("text and dataset both say what to train on: give one of the two")
    return flags | {"dataset": str(file_of(text))}


def file_of(text: object) -> Path:
    if isinstance(text, str) and text.strip():
        return code.text_file(text, ".txt")
    if isinstance(text, Iterable) and not isinstance(text, str | Mapping):
        documents = list(text)
        if documents and all(isinstance(document, str) for document in documents):
            lines = [json.dumps({"text": document}) + "\n" for document in documents]
            return code.text_file("".join(lines), ".jsonl")
    raise UserError(
        "text must be a string to train on, or a list of them. A file's name goes in dataset"
    )


def named(setting: str, value: object) -> object:
    if isinstance(value, nn.Module | torch.optim.Optimizer):
        raise UserError(f"{setting} takes the class, {type(value).__name__}, not an instance of it")
    return given.named(value) if setting in ("model", "optimizer") else value


def listed(setting: str, values: object) -> str:
    if isinstance(values, str) or not isinstance(values, Sequence):
        values = [values]
    return ",".join(str(named(setting, value)) for value in values)


@contextmanager
def run_folder_for(cfg: Config) -> Iterator[Path]:
    if cfg.out_dir or cfg.init_from == "resume":
        yield find_run(cfg.out_dir)
        return
    run = folder.make_new()  # at once, or a call in the same second could take its name
    try:
        yield run
    finally:
        with suppress(OSError):  # it is empty only if the run never began
            run.rmdir()


@contextmanager
def like_a_new_process() -> Iterator[None]:
    """torch's generators and modes belong to the whole process, so calls in threads take turns."""
    with TURN, one_command(), given.for_one_call(), own_generators():
        if torch.get_default_dtype() != torch.float32 or torch.get_default_device().type != "cpu":
            raise UserError(
                "torch's default dtype and device must be float32 and the CPU: "
                "choose others with the settings dtype and device"
            )
        with torch.inference_mode(False), torch.enable_grad(), torch.autocast("cpu", enabled=False):
            yield


def own_generators() -> AbstractContextManager:
    """The caller's random numbers go on afterwards as if none had been drawn."""
    in_use = torch.cuda.is_initialized()
    return torch.random.fork_rng(range(torch.cuda.device_count() if in_use else 0))
