import io
from dataclasses import replace

import pytest
import torch
from conftest import script

import sample
from data import load_dataset
from data.tokenizer import byte_tokenizer
from model import Kimi, ModelConfig, pick_token
from nanokimi.errors import UserError
from nanokimi.next_token import can_follow, repeats
from sample import SampleSettings
from train import train


@pytest.fixture
def run(tiny):
    cfg = tiny()
    train(cfg)
    return cfg.out_dir


def test_only_text_goes_to_standard_output_under_any_locale(tiny, tmp_path):
    path = tmp_path / "greek.txt"
    path.write_text("άλφα=βήτα <|endoftext|> " * 100, encoding="utf-8")
    cfg = tiny(dataset=str(path))
    train(cfg)
    path.unlink()
    arguments = ["--out_dir", cfg.out_dir, "--start=α=β<|endoftext|>", "--max_new_tokens=40"]
    done = script("sample.py", *arguments, env={"LC_ALL": "C", "PYTHONIOENCODING": "ascii"})
    assert done.stdout.startswith("α=β<|endoftext|>") and len(done.stdout) == 16 + 40 + 1
    assert cfg.out_dir in done.stderr


def test_odd_requests_give_text_and_the_seed_decides_it(run, capsys, tmp_path):
    def text(**changes):
        sample.sample(SampleSettings(out_dir=run, max_new_tokens=40, device="cpu", **changes))
        return capsys.readouterr().out

    assert text() == text(top_k=10**9) != text(seed=1)
    for greedy in (dict(temperature=1e-30), dict(top_k=1), dict(top_p=1e-9)):
        assert text(repetition_penalty=1, **greedy) == text(temperature=0)
    assert text(temperature=0, repetition_penalty=9) != text(temperature=0)
    assert len(text(prompt="12 " * 50)) == 150 + 40 + 1
    (tmp_path / "prompt.txt").write_bytes(b"\xef\xbb\xbf1 is\r\n")
    assert text(prompt=f"FILE:{tmp_path / 'prompt.txt'}") == text(prompt="1 is\n")
    (tmp_path / "prompt.txt").write_text("1 is\n", encoding="utf-16")
    assert text(prompt=f"FILE:{tmp_path / 'prompt.txt'}") == text(prompt="1 is\n")
    with pytest.raises(UserError, match="missing.txt is no file"):
        text(prompt=f"FILE:{tmp_path / 'missing.txt'}")
    assert text(use_cache=False) == text()
    assert text(num_samples=3).count("-----\n") == 2
    with pytest.raises(UserError, match="é"):
        text(prompt="1é")
    with pytest.raises(UserError, match="temperature"):
        text(temperature=-1)
    with pytest.raises(UserError, match="repetition_penalty must be from 1"):
        text(repetition_penalty=0)


def test_without_a_prompt_a_model_of_many_documents_starts_one(tiny, tmp_path, capsys):
    (tmp_path / "lines.jsonl").write_text('{"text": "abc\\n"}\n' * 200)
    cfg = tiny(dataset=str(tmp_path / "lines.jsonl"), max_iters=30)
    train(cfg)
    sample.sample(SampleSettings(cfg.out_dir, temperature=0))
    assert capsys.readouterr().out == "abc\n\n"


def test_sampling_stops_at_the_end_of_a_document(text, monkeypatch):
    tokenizer = load_dataset(str(text), "bpe", 270).tokenizer
    ids = [*tokenizer.encode("né"), tokenizer.eot, *tokenizer.encode("more")]
    monkeypatch.setattr(Kimi, "generate", lambda *_, steer=None: iter(ids))
    pieces = sample.continuation(Kimi(ModelConfig(vocab_size=270)), tokenizer, SampleSettings())
    assert "".join(pieces) == "né"


def test_an_untrained_model_writes_whole_characters_and_loses_no_byte_but_at_the_end():
    torch.manual_seed(0)
    model = Kimi(ModelConfig(vocab_size=257, n_embd=8, n_layer=1)).eval()
    model.head.register_forward_hook(lambda _, __, x: x.index_fill(-1, torch.tensor(256), -99))
    for n in range(40, 50):
        cfg = SampleSettings(max_new_tokens=n)
        text = "".join(sample.continuation(model, byte_tokenizer(), cfg))
        assert "\ufffd" not in text and not text.isascii() and n - 3 <= len(text.encode()) <= n


@pytest.mark.parametrize(
    "unfinished, spelling, can",
    [(b"", b"", True), (b"\xe4", b"", False), (b"\xe4", b"\xb8\xad\xe6", True),
     (b"\xed", b"\x9f", True), (b"\xed", b"\xa0", False), (b"\xe0", b"\x80", False),
     (b"\xef\xbf", b"\xbd", False)],
)  # fmt: skip
def test_no_token_leads_where_a_character_cannot_be_finished(unfinished, spelling, can):
    assert can_follow(unfinished, spelling) == can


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
    [(1, 0, 1, [1, 5, 3, 1]), (0.5, 0, 1, [1, 25, 9, 1]), (1, 2, 1, [0, 5, 3, 0]),
     (1, 0, 0.7, [0, 5, 3, 0])],
)  # fmt: skip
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
