"""inspect.jsonl, who trains what, a model's attention, and the page."""

import json
import os
import re
import shutil
from pathlib import Path

import numpy as np
import pytest
import torch
import torch.nn.functional as F
from conftest import assert_same_weights, command, weights_of
from torch import nn

from nanokimi.errors import UserError
from nanokimi.inspection import __main__ as inspect_run
from nanokimi.inspection import figures, spelling
from train import train

FLAT = dict(min_lr_fraction=1.0)  # so that a shorter run is the start of a longer one
MARKUP = "</script><!--"
PROMPT = "</script><b>$1$</b> <!-- 中\n  x"


def recorded(run):
    return [json.loads(line) for line in Path(run, "inspect.jsonl").read_text().splitlines()]


@pytest.mark.parametrize("changes", [dict(qk_clip=0.05, n_embd=48), dict(master_weights=True)])
def test_a_line_is_the_difference_between_two_checkpoints(tiny, changes):
    train(shorter := tiny("shorter", max_iters=3, **FLAT, **changes))
    train(cfg := tiny(max_iters=4, inspect_interval=2, **FLAT, **changes))
    before, after = weights_of(shorter), weights_of(cfg)
    lines = recorded(cfg.out_dir)
    matrices = [name for name in after if after[name].ndim > 1]
    expected = [(step, name) for step in (2, 4) for name in matrices]
    assert sorted((line["step"], line["name"]) for line in lines) == sorted(expected)
    for line in lines[len(matrices) :]:
        weights = after[line["name"]].double().numpy()
        change = weights - before[line["name"]].double().numpy()
        values = np.sort(np.linalg.svd(change, compute_uv=False), axis=None)[::-1]
        if len(values) > 64:
            values = values[[round(i * (len(values) - 1) / 63) for i in range(64)]]
        assert line["singular_values"] == pytest.approx(values, rel=1e-4, abs=1e-8)
        assert line["update_rms"] == pytest.approx(np.sqrt(np.mean(change**2)))
        assert line["weight_rms"] == pytest.approx(np.sqrt(np.mean(weights**2)))


def test_recording_changes_no_weight_and_survives_a_kill(tiny):
    train(unrecorded := tiny("unrecorded", dropout=0.1, **FLAT))
    train(whole := tiny("whole", dropout=0.1, inspect_interval=2, **FLAT))
    assert_same_weights(whole, unrecorded)

    train(cut := tiny("cut", dropout=0.1, inspect_interval=2, max_iters=3, **FLAT))
    with Path(cut.out_dir, "inspect.jsonl").open("a") as file:  # as a kill before a save leaves it
        file.write(json.dumps(recorded(whole.out_dir)[-1]) + '\n{"step": 6, "na')
    train(command(init_from="resume", out_dir=cut.out_dir, max_iters=6, quiet=True))
    assert recorded(cut.out_dir) == recorded(whole.out_dir)


def test_each_parameters_rule_is_stored(fit):
    run = fit(learning_rate=0.01, adamw_learning_rate=0.002, weight_decay=0.25)
    found = {}
    for group in json.loads((run.folder / "param_groups.json").read_text()):
        rule = group["rule"], group["learning_rate"], group["weight_decay"]
        found |= dict.fromkeys(group["parameters"], rule)
    assert set(found) == set(dict(run.model.named_parameters()))
    assert found["blocks.1.mlp.experts.up"] == ("Muon", 0.01, 0.25)
    assert found["norm.weight"] == ("AdamW", 0.002, 0)


@pytest.fixture
def no_figures(monkeypatch):
    monkeypatch.setattr(figures, "picture", lambda title, *_: figures.Picture(title, ""))


def data_of(page):
    return json.loads(re.search("const data = (.*);", page)[1])


def plain(name):
    """Without the invisible marks that isolate a quotation."""
    return re.sub("[\u2068\u2069]", "", name)


@torch.no_grad()
def test_k2s_attention_is_that_of_transformers(fit, tmp_path):
    transformers = pytest.importorskip("transformers")
    trained = fit(learning_rate=0.2)
    trained.export(tmp_path / "exported")
    theirs = transformers.AutoModelForCausalLM.from_pretrained(
        tmp_path / "exported", attn_implementation="eager"
    )
    tokens = torch.tensor([trained.tokenizer.encode("12 times 12 is")])
    expected = torch.cat(theirs(tokens, output_attentions=True).attentions)
    assert expected.shape == (2, 2, 14, 14) and expected[:, :, -1].std() > 0.01
    torch.testing.assert_close(trained.attention("12 times 12 is"), expected, atol=1e-5, rtol=1e-4)


def test_k3_shows_its_latent_layers_and_names_the_others(fit, no_figures):
    k3 = fit(model="k3", n_layer=3, delta_ratio=1, max_iters=1)  # delta, latent, latent
    assert k3.attention("1 times").shape == (2, 2, 7, 7)
    assert "Not listed: blocks.0.attn (DeltaAttention)" in k3.inspect("1")
    with pytest.raises(UserError, match="must have 1 to 16 tokens"):
        k3.attention("1" * 17)


class Bigram(nn.Module):
    def __init__(self, config):
        super().__init__()
        self.embed = nn.Embedding(config.vocab_size, 8)
        self.hidden = nn.Linear(8, 8)
        self.head = nn.Linear(8, config.vocab_size)

    def mix(self, x):
        return self.hidden(x)

    def forward(self, idx, targets=None):
        logits = self.head(self.mix(self.embed(idx)))
        return logits, None if targets is None else F.cross_entropy(logits.mT, targets)


class TorchsOwn(Bigram):
    def __init__(self, config):
        super().__init__(config)
        self.hidden = nn.ModuleDict({MARKUP: nn.MultiheadAttention(8, 4, batch_first=True)})

    def mix(self, x, weights=False):
        future = torch.ones(x.size(1), x.size(1), dtype=torch.bool, device=x.device).triu(1)
        options = dict(attn_mask=future, need_weights=weights, average_attn_weights=False)
        return self.hidden[MARKUP](x, x, x, **options)[weights]


def test_torchs_own_attention_layer_is_seen_and_its_name_stays_text(fit, no_figures):
    trained = fit(model=TorchsOwn, max_iters=1)
    x = trained.model.embed(torch.tensor([trained.tokenizer.encode("1 times")]))
    torch.testing.assert_close(trained.attention("1 times"), trained.model.mix(x, weights=True))
    page = trained.inspect("1 times")
    assert MARKUP not in page and data_of(page)["attention"][0][0] == f"hidden.{MARKUP}"


def test_windows_of_attention_are_those_of_their_texts_alone(fit, no_figures):
    no_lookups = dict(ngram_orders=[], copy_orders=[])  # which would see beyond a window
    trained = fit(model="speedrun", attention_window=4, learning_rate=0.2, **no_lookups)
    windows = {0: "12 t", 4: "imes", 8: " 1"}
    expected = torch.zeros(2, 2, 10, 10)
    visits = []
    for start, text in windows.items():
        end = start + len(text)
        expected[:, :, start:end, start:end] = trained.attention(text)
        visits += data_of(trained.inspect(text))["experts"][0][1]
    torch.testing.assert_close(trained.attention("12 times 1"), expected)
    assert data_of(trained.inspect("12 times 1"))["experts"] == [["blocks.1.mlp", visits]]


def test_part_of_a_character_is_named_by_what_it_spells():
    characters = spelling.characters_of([b"\x80", b"\xe4\xb8", b"\xad", "\u202e".encode()])
    names = [plain(spelling.token_name(i, characters)) for i in range(4)]
    assert names == ["“�”", "“中” (part 1 of 2)", "“中” (part 2 of 2)", "“<U+202E>”"]
    assert plain(spelling.guess_name(b"a\xe4\xb8", b"\x8a", "a中")) == "“上”"


def test_the_page_says_what_a_run_lacks(fit, text, no_figures):
    trained = fit(model=Bigram, max_iters=1)
    with pytest.raises(UserError, match="has no attention"):
        trained.attention("1")
    text.unlink()
    (trained.folder / "param_groups.json").unlink()  # as in an older run
    sections = re.findall(r'<section id="(\w+)">(.*?)</section>', trained.inspect(), re.DOTALL)
    lacking = {"spectra", "sizes", "logits", "loads", "attention", "experts", "losses", "groups"}
    assert {name for name, body in sections if 'class="absent"' in body} == lacking


def test_limits_keep_the_page_small_and_other_files_safe(fit, tmp_path, no_figures):
    trained = fit(max_iters=0, block_size=300, n_head=32, head_dim=4, final_eval_tokens=300)
    assert len(trained.inspect()) < 2_200_000  # which leaves the figures their room
    with pytest.raises(UserError, match="has 154 tokens, and a page on this model holds 153"):
        inspect_run.main([str(trained.folder), "--prompt=" + "1" * 154])
    (tmp_path / "mine.html").write_text("<p>mine")
    for target, refusal in [("mine.html", "did not write it"), ("text.txt", "must name an .html")]:
        with pytest.raises(UserError, match=refusal):
            trained.inspect("1", to=target)
    assert (tmp_path / "mine.html").read_text() == "<p>mine"
    for _ in range(2):
        inspect_run.main(["--prompt=1"])
    assert (trained.folder / "inspect.html").read_text(encoding="utf-8") == trained.inspect("1")


@pytest.fixture
def browser():
    playwright = pytest.importorskip("playwright.sync_api")
    chromium = shutil.which("chromium") or shutil.which("chromium-browser")
    if not chromium:
        pytest.skip("there is no chromium on the PATH: apt-get install chromium")
    offline = ["--disable-background-networking", "--disable-component-update", "--disable-sync"]
    with playwright.sync_playwright() as driver:
        yield driver.chromium.launch(executable_path=chromium, args=["--disable-gpu", *offline])


@torch.no_grad()
def test_the_page_in_a_browser(browser, fit, tmp_path):
    name = "<b>$x$" if os.name == "posix" else "$x$"
    trained = fit(
        tokenizer="byte", block_size=32, inspect_interval=3, out_dir=name, learning_rate=0.2
    )
    inline = trained.inspect(PROMPT, to="page.html")._repr_html_()
    page = browser.new_page(viewport={"width": 360, "height": 700}, has_touch=True)
    problems = []
    page.on("pageerror", problems.append)
    page.on(
        "request", lambda sent: sent.url.startswith(("file:", "data:")) or problems.append(sent)
    )
    page.goto((tmp_path / "page.html").as_uri())

    assert page.inner_text("h1") == name and page.locator(".absent").count() == 0
    assert page.text_content("#shaded") == PROMPT.replace("\n", "↵")
    assert page.evaluate("document.documentElement.scrollWidth") <= 360
    assert page.evaluate("[...document.images].filter(image => image.naturalWidth).length") == 11

    tokens = torch.tensor([list(PROMPT.encode())])
    moe = trained.model.blocks[1].mlp
    inputs = []
    moe.register_forward_pre_hook(lambda _, args: inputs.append(args[0][0]))
    log_probs = trained.model(tokens)[0][0].log_softmax(-1)
    losses = F.cross_entropy(log_probs[:-1], tokens[0, 1:], reduction="none")
    page.hover("#shaded > span >> nth=3")
    assert f"a loss of {losses[2]:.2f}" in page.inner_text("#guesses")
    page.press("#shaded", "ArrowRight")
    assert f"a loss of {losses[3]:.2f}" in page.inner_text("#guesses")
    assert f"{log_probs[3].exp().max():.1%}" in page.inner_text("#guesses div >> nth=0")
    page.tap("#shaded .cells > span >> nth=1")
    assert "Token 27, “中” (part 2 of 3)" in plain(page.inner_text("#guesses"))
    page.tap("#losses button >> nth=0")
    assert f"a loss of {losses[24]:.2f}" in page.inner_text("#guesses")

    def colors(selector):
        script = "all => all.map(element => getComputedStyle(element).backgroundColor)"
        return page.eval_on_selector_all(selector, script)

    edges = [float(tick[:-1]) for tick in page.locator("#probability-ticks > *").all_inner_texts()]
    levels = np.digitize(100 * (-losses).exp(), edges)
    for theme, paper in [("dark", "rgb(20, 20, 20)"), ("light", "rgb(255, 255, 255)")]:
        page.emulate_media(color_scheme=theme)
        scale = colors("#loss-ramp > *")
        assert colors("body") == [paper] and len(set(scale)) == 8 and len(set(levels)) > 1
        assert colors("#shaded .token")[1:] == [scale[level] for level in levels]

    page.select_option("#layer", "blocks.1.attn")
    page.select_option("#head", "1")
    alphas = page.evaluate(
        """() => [...document.querySelector("canvas").getContext("2d")
            .getImageData(0, 0, 32, 32).data].filter((_, i) => i % 4 == 3)"""
    )
    drawn = torch.tensor(alphas).view(32, 32) / 255
    torch.testing.assert_close(drawn, trained.attention(PROMPT)[1, 1].sqrt(), atol=0.0021, rtol=0)
    page.tap("canvas", position={"x": 5, "y": 1})
    assert plain(page.inner_text("#most-read .bar")) == "100%token 1, “<”"

    chosen, weights = moe.route(inputs[0])
    ranked = [sorted(zip(w, c), reverse=True) for w, c in zip(weights.tolist(), chosen.tolist())]
    expected = [str(expert) for visits in ranked for _, expert in visits]
    assert page.locator("#visits small").all_text_contents() == expected

    page.set_content(inline)  # as a notebook shows it
    assert page.frame_locator("iframe").locator("#shaded .token").count() == 32
    assert not problems
