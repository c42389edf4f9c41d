"""One HTML page on a run, which needs neither a server nor a network. page.html is its template."""

import base64
import math
import re
from collections.abc import Callable
from pathlib import Path
from typing import TYPE_CHECKING

import torch
from jinja2 import Environment, FileSystemLoader, StrictUndefined
from markupsafe import Markup
from torch import Tensor, nn

from nanokimi import files
from nanokimi.errors import UserError
from nanokimi.inspection import figures, spelling
from nanokimi.inspection.trace import NO_ATTENTION, Trace, route_of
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
    window = window_of(saved)
    limit, reason = token_limit(model, saved.model_config["block_size"], window)
    if not prompt:
        tokens = validation(limit)
        while len(tokens) > 1 and tokenizer.decode(tokens).endswith("\ufffd"):  # half a character
            tokens.pop()
    elif saved.is_list:
        tokens = encode(saved, tokenizer, "\n" + prompt)  # at the start of a line, as in a sample
    else:
        tokens = encode(saved, tokenizer, prompt)
    if len(tokens) > limit:
        raise UserError(f"the prompt has {len(tokens):,} tokens, and {reason} {limit}: shorten it")

    end_of_text = b"\n" if saved.is_list else b"<end of text>"
    spellings = [token or end_of_text for token in tokenizer.tokens]
    lines = read_metrics(saved.run)
    recorded = updates.read(saved.run)
    tau = saved.settings["qk_clip"]
    loader = FileSystemLoader(Path(__file__).parent)
    environment = Environment(loader=loader, autoescape=True, undefined=StrictUndefined)
    html = environment.get_template("page.html").render(
        saved=saved,
        is_prompt=bool(prompt),
        text=text_views(model, tokens, spellings, window) if tokens else None,
        no_attention=NO_ATTENTION,
        has_routers=any(map(route_of, model.modules())),
        has_steps=any(line["step"] for line in lines),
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


def window_of(saved: Checkpoint) -> int:
    return saved.model_config.get("attention_window", 0)


def encode(saved: Checkpoint, tokenizer: "Tokenizer", prompt: str) -> list[int]:
    """In a list, end-of-text stands for a line end."""
    if not saved.is_list or tokenizer.eot is None:
        return tokenizer.encode(prompt)
    lines = map(tokenizer.encode, prompt.split("\n"))
    return [token for line in lines for token in (tokenizer.eot, *line)][1:]


def token_limit(model: nn.Module, block_size: int, window: int) -> tuple[int, str]:
    layers = Trace(model, [0] * min(2, block_size), window).attention
    n_heads = max(1, sum(len(weights) for _, weights in layers))
    fitting = min(MOST_TOKENS, math.isqrt(MOST_WEIGHTS // n_heads))
    if block_size <= fitting:
        return block_size, "the model's context holds"
    return fitting, "a page on this model holds"


def unread_layers(model: nn.Module, trace: Trace) -> dict[str, str]:
    """The class of each layer that gave no weights, where its like in another block did."""
    read = {name for name, _ in trace.attention}
    places = {re.sub(r"\d+", "N", name) for name in read}
    others = {name: type(m).__name__ for name, m in model.named_modules() if name not in read}
    return {name: kind for name, kind in others.items() if re.sub(r"\d+", "N", name) in places}


def text_views(model: nn.Module, tokens: list[int], spellings: list[bytes], window: int) -> dict:
    """What the page's script draws from."""
    trace = Trace(model, tokens, window)
    log_probs = trace.logits.log_softmax(-1)
    if log_probs.isnan().any():
        raise UserError("the model's logits for this text are not finite")
    spelled = [spellings[token] for token in tokens]
    characters = spelling.characters_of(spelled)

    described: list[dict] = [{"name": spelling.token_name(0, characters)}]  # nothing predicts it
    for position, prediction in enumerate(log_probs[:-1], start=1):
        before = b"".join(spelled[:position])
        # The characters from here on come first, so that a right guess has the right example.
        ahead_first = sorted(characters, key=lambda char: char.positions[-1] < position)
        examples = "".join(char.text for char in ahead_first)
        guesses = []
        for guess in prediction.topk(min(N_GUESSES, len(prediction))).indices.tolist():
            name = spelling.guess_name(before, spellings[guess], examples)
            guesses.append((name, prediction[guess].exp().item(), guess == tokens[position]))
        loss = min(-prediction[tokens[position]].item(), 1e9)  # JSON has no infinity
        name = spelling.token_name(position, characters)
        described.append({"name": name, "loss": loss, "guesses": guesses})
    return {
        "characters": characters,
        "tokens": described,
        "attention": [(name, list(map(packed, heads))) for name, heads in trace.attention],
        "unread": unread_layers(model, trace),
        "in_windows": trace.n_windows > 1,
        "experts": [(name, chosen.tolist()) for name, chosen in trace.experts],
    }


def packed(weights: Tensor) -> str:
    """A byte for each, of its square root, which keeps the small ones apart."""
    levels = (255 * weights.clamp(0, 1).sqrt()).round().to(torch.uint8)
    return base64.b64encode(levels.numpy().tobytes()).decode()
