"""What a model writes: whole characters, no loops, lists, and the end of a word."""

import io
from dataclasses import replace

import pytest
import torch
from conftest import script, write
from test_split import NAMES

import sample
from data.tokenizer import byte_tokenizer
from model import Kimi, ModelConfig, pick_token
from nanokimi import sampling
from nanokimi.errors import UserError
from nanokimi.next_token import repeats
from nanokimi.plugins import models
from sample import SampleSettings


@pytest.fixture
def run(fit):
    return str(fit().folder)


def test_only_text_goes_to_standard_output_under_any_locale(fit, text):
    text.write_text("άλφα=βήτα <|endoftext|> " * 100, encoding="utf-8")
    fit()
    text.unlink()
    arguments = ["--start=α=β<|endoftext|>", "--max_new_tokens=40"]
    done = script("sample.py", *arguments, env={"LC_ALL": "C", "PYTHONIOENCODING": "ascii"})
    assert done.stdout.startswith("α=β<|endoftext|>") and len(done.stdout) == 16 + 40 + 1


def test_odd_requests_give_text_and_the_seed_decides_it(run, capsys):
    def text(**changes):
        sample.sample(SampleSettings(out_dir=run, max_new_tokens=40, device="cpu", **changes))
        return capsys.readouterr().out

    assert text() == text(top_k=10**9) == text(use_cache=False) != text(seed=1)
    for greedy in (dict(temperature=1e-30), dict(top_k=1), dict(top_p=1e-9)):
        assert text(repetition_penalty=1, **greedy) == text(temperature=0)
    assert text(temperature=0, repetition_penalty=9) != text(temperature=0)
    assert len(text(prompt="12 " * 50)) == 150 + 40 + 1
    write("prompt.txt", "1 is\r\n".encode("utf-16"))
    assert text(prompt="FILE:prompt.txt") == text(prompt="1 is\n")
    assert text(num_samples=3).count("-----\n") == 2
    for bad in (dict(prompt="FILE:missing"), dict(temperature=-1), dict(repetition_penalty=0)):
        with pytest.raises(UserError, match="missing is no file|must be"):
            text(**bad)


def test_without_a_prompt_a_model_of_many_documents_writes_one(fit):
    assert fit(text=["abc\n"] * 200, max_iters=30).generate(temperature=0) == "abc\n"


def test_an_untrained_model_writes_whole_characters_and_loses_no_byte_but_at_the_end():
    torch.manual_seed(0)
    model = Kimi(ModelConfig(vocab_size=257, n_embd=8, n_layer=1)).eval()
    model.head.register_forward_hook(lambda _, __, x: x.index_fill(-1, torch.tensor(256), -99))
    for n in range(40, 50):
        cfg = SampleSettings(max_new_tokens=n)
        text = "".join(sample.continuation(model, byte_tokenizer(), cfg))
        assert "\ufffd" not in text and not text.isascii() and n - 3 <= len(text.encode()) <= n


def test_the_penalty_is_for_loops_and_long_copies_and_not_for_words_or_indents():
    def penalised(text):
        found = repeats(list(text.encode()), byte_tokenizer().tokens)
        return {chr(token): excess for token, excess in found.items()}

    assert penalised("the keeper lights the lamp, and the keeper lig") == {}
    assert penalised("if x:\n" + " " * 24) == {}
    assert penalised("self.self.") == {} and penalised("self.self.sel") == {"f": 3}
    assert penalised("éèêë" * 2 + "éè") == {"\xc3": 2}
    alphabet = "abcdefghijklmnopqrstuvwxyz"
    assert penalised(f"{alphabet}!0123{alphabet}") == {"!": 2}


@pytest.mark.parametrize(
    "temperature, top_k, top_p, odds",
    [(0.5, 0, 1, [1, 25, 9, 1]), (1, 2, 1, [0, 5, 3, 0]), (1, 0, 0.7, [0, 5, 3, 0])],
)
def test_tokens_are_drawn_with_the_right_odds(temperature, top_k, top_p, odds):
    torch.manual_seed(0)
    logits = torch.tensor([0.1, 0.5, 0.3, 0.1]).log()
    draws = [pick_token(logits, temperature, top_k, top_p) for _ in range(6000)]
    shares = [draws.count(token) / 6000 for token in range(4)]
    assert shares == pytest.approx([n / sum(odds) for n in odds], abs=0.03)


def test_interactive_continues_each_line_through_errors_and_ctrl_c(run, capsys, monkeypatch):
    def stopped_at_seven(model, tokenizer, cfg, *rest):
        yield from continuation(model, tokenizer, cfg, *rest)
        if cfg.prompt == "7":
            raise KeyboardInterrupt

    cfg = SampleSettings(out_dir=run, max_new_tokens=9, temperature=0, device="cpu")
    expected = [sample.sample(replace(cfg, prompt=prompt))[0] for prompt in ("12 is", "3")]
    capsys.readouterr()
    continuation = sample.continuation
    monkeypatch.setattr(sample, "continuation", stopped_at_seven)
    monkeypatch.setattr("sys.stdin", io.StringIO("12 is\n7\nQ\n3\n"))
    assert sample.sample(replace(cfg, interactive=True)) == expected
    printed = capsys.readouterr()
    assert printed.out.startswith(f"12 is{expected[0]}\n7") and printed.err.count("loaded") == 1
    assert "'Q' (U+0051) is not in this model's vocabulary" in printed.err


def test_a_prompt_may_end_anywhere_in_a_word(fit):
    lines = ["the keeper lights the lamp", "the ferry brings the pöst"]
    trained = fit(text="\n".join(lines * 200), tokenizer="bpe", vocab_size=290, max_iters=40)
    for line in lines:
        for n in range(len("the k"), len(line)):
            assert trained.generate(line[:n], 8, temperature=0).startswith(line)
    assert trained.generate("the kee", 0) == "the kee"


def test_healing_draws_each_spelling_with_the_models_own_probability():
    spellings = [b"x", b"a", b"b", b"ab", b"abc", b"bd"]
    torch.manual_seed(0)
    model = models.new_model("gpt2", dict(vocab_size=6, block_size=4, n_embd=8)).eval()

    def log_prob(*tokens):
        logits = model(torch.tensor([[0, *tokens[:-1]]]))[0][0]
        return logits.log_softmax(1)[range(len(tokens)), tokens].sum().item()

    offered = []
    healed = sampling.heal(model, [0, 1, 2], 5, spellings, lambda s: offered.extend(s) or 1)
    assert healed == ([0, 4], b"c")
    expected = [log_prob(3), log_prob(4), log_prob(1, 2), log_prob(1, 5)]
    assert offered == pytest.approx(expected, abs=1e-5)


def test_the_sample_of_a_list_is_a_list(fit):
    run = fit(dataset=write("names.txt", "\n".join(NAMES)), max_iters=60)
    listed = run.generate("Lemon\nMa", 300, seed=0).splitlines()
    assert listed[0] == "Lemon" and listed[1].startswith("Ma") and len(listed) > 30
    assert len({name[0] for name in listed if name}) >= 8
    assert sum(name.istitle() for name in listed) > 0.8 * len(listed)


def test_a_closing_sample_that_is_in_the_training_text_is_counted(fit, capsys):
    text = ["ab", "ba"] * 99 + NAMES[:9]
    fit(text=text, max_iters=40, eval_interval=0, quiet=False, sample_tokens=9)
    drawn, verdict = capsys.readouterr().out.split("loss.png\n\n")[1].split("\n\n")
    n_new = sum(line not in text for line in drawn.splitlines())
    assert n_new < 5 and verdict.startswith(f"{n_new} of these 10")
