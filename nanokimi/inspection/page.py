"""One HTML page on a run, which needs neither a server nor a network. page.html is its template."""

import base64
import codecs
import math
from collections.abc import Callable
from functools import partial
from pathlib import Path
from typing import TYPE_CHECKING

import torch
from jinja2 import Environment, FileSystemLoader, StrictUndefined
from markupsafe import Markup
from torch import Tensor, nn

from nanokimi import files
from nanokimi.errors import UserError
from nanokimi.inspection import figures
from nanokimi.inspection.trace import IN_WINDOWS, NO_ATTENTION, Trace
from nanokimi.outputs import is_our_page
from nanokimi.run import groups, updates
from nanokimi.run.checkpoint import Checkpoint
from nanokimi.run.metrics import read_metrics

if TYPE_CHECKING:
    from data import Tokenizer

MOST_TOKENS = 256
MOST_WEIGHTS = 1_500_000  # of attention, a byte each. With the figures, a page stays under 5 MB
N_GUESSES = 5
FRAME = Markup(
    '<iframe sandbox="allow-scripts" title="nanokimi inspect" srcdoc="{}" '
    'style="width: 100%; height: 720px; border: 0"></iframe>'
)


class Page(str):
    """The HTML. A notebook shows it in a frame, apart from its own styles and scripts."""

    def _repr_html_(self) -> str:
        return str(FRAME.format(str(self)))

    def __repr__(self) -> str:
        return f"<a page of {len(self):,} characters>"

    def save(self, path: Path) -> None:
        if path.suffix.lower() not in (".html", ".htm"):
            raise UserError(f"to={path} must name an .html file")
        if path.exists() and not is_our_page(path):
            raise UserError(f"{path} exists, and nanokimi did not write it: choose another --to")
        path.parent.mkdir(parents=True, exist_ok=True)
        files.write_text(path, self)


def render(
    saved: Checkpoint,
    model: nn.Module,
    tokenizer: "Tokenizer",
    prompt: str,
    validation: Callable[[int], list[int]],
) -> Page:
    """`validation` gives up to so many tokens of the validation text: none, if that is gone."""
    limit, reason = token_limit(model, saved.model_config["block_size"])
    tokens = tokenizer.encode(prompt) if prompt else validation(limit)
    if len(tokens) > limit:
        raise UserError(f"the prompt has {len(tokens):,} tokens, and {reason} {limit}: shorten it")

    lines = read_metrics(saved.run)
    recorded = updates.read(saved.run)
    tau = saved.settings["qk_clip"]
    loader = FileSystemLoader(Path(__file__).parent)
    environment = Environment(loader=loader, autoescape=True, undefined=StrictUndefined)
    html = environment.get_template("page.html").render(
        saved=saved,
        is_prompt=bool(prompt),
        text=text_views(model, tokenizer, tokens) if tokens else None,
        no_attention=NO_ATTENTION,
        in_windows=IN_WINDOWS,
        groups=groups.read(saved.run),
        summary=groups.summary,
        curves=figures.curve_pictures(lines),
        spectra=figures.spectrum_pictures(recorded),
        sizes=figures.size_pictures(recorded),
        logits=figures.logit_pictures(lines, tau),
        loads=figures.load_pictures(lines),
        most_panels=figures.MOST_PANELS,
    )
    return Page(html)


def token_limit(model: nn.Module, block_size: int) -> tuple[int, str]:
    layers = Trace(model, [0] * min(2, block_size)).attention
    n_heads = max(1, sum(len(weights) for _, weights in layers))
    fitting = min(MOST_TOKENS, math.isqrt(MOST_WEIGHTS // n_heads))
    if block_size <= fitting:
        return block_size, "the model's context holds"
    return fitting, "a page on this model holds"


def text_views(model: nn.Module, tokenizer: "Tokenizer", tokens: list[int]) -> dict:
    """What the page's script draws from."""
    trace = Trace(model, tokens)
    log_probs = trace.logits.log_softmax(-1)
    if log_probs.isnan().any():
        raise UserError("the model's logits for this text are not finite")

    # A character may span several tokens. It is shown on the one that completes it.
    decoder = codecs.getincrementaldecoder("utf-8")("replace")
    described = []
    for position, token in enumerate(tokens):
        spell = partial(spelling, tokenizer, unfinished=decoder.getstate()[0])
        entry: dict = {"text": decoder.decode(tokenizer.tokens[token]), "name": spell(token)}
        if position:  # nothing predicts the first
            prediction = log_probs[position - 1]
            top = prediction.topk(min(N_GUESSES, len(prediction)))
            entry["loss"] = min(-prediction[token].item(), 1e9)  # JSON has no infinity
            entry["guesses"] = list(
                zip(map(spell, top.indices.tolist()), top.values.exp().tolist())
            )
        described.append(entry)
    return {
        "tokens": described,
        "uniform_loss": math.log(max(2, tokenizer.vocab_size)),
        "attention": [(name, list(map(packed, heads))) for name, heads in trace.attention],
        "experts": [(name, chosen.tolist()) for name, chosen in trace.experts],
    }


def spelling(tokenizer: "Tokenizer", token: int, unfinished: bytes) -> str:
    if token == tokenizer.eot:
        return "<end of text>"
    return (unfinished + tokenizer.tokens[token]).decode("utf-8", "backslashreplace")


def packed(weights: Tensor) -> str:
    """A byte for each, of its square root, which keeps the small ones apart."""
    levels = (255 * weights.clamp(0, 1).sqrt()).round().to(torch.uint8)
    return base64.b64encode(levels.numpy().tobytes()).decode()
