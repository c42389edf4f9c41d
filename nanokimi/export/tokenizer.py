"""A saved tokenizer (Tokenizer.to_dict) in the format of Hugging Face's tokenizers library."""

from typing import Any

Json = dict[str, Any]

EOT = "<|endoftext|>"
# That format spells a visible byte as itself, and the other 68 as the characters from 256 on.
INVISIBLE = [i for i in range(256) if not chr(i).isprintable() or chr(i) == " "]
SPELLING = {byte: 256 + i for i, byte in enumerate(INVISIBLE)}
BYTE_LEVEL = dict(type="ByteLevel", add_prefix_space=False, trim_offsets=False, use_regex=False)


def tokenizer_json(saved: Json) -> Json:
    """All four tokenizers are BPE there; char and byte just have nothing to merge."""
    tokens = [bytes.fromhex(token) for token in saved["tokens"][: saved["eot"]]]
    chars, pattern = saved["name"] == "char", saved["pattern"]
    words = dict(type="Split", pattern={"Regex": pattern}, behavior="Isolated", invert=False)
    steps = ([words] if pattern else []) + ([] if chars else [BYTE_LEVEL])
    eot = dict(id=saved["eot"], content=EOT, special=True)
    eot |= dict(single_word=False, lstrip=False, rstrip=False, normalized=False)
    return {
        "version": "1.0",
        "added_tokens": [] if saved["eot"] is None else [eot],
        "pre_tokenizer": {"type": "Sequence", "pretokenizers": steps},
        "decoder": {"type": "Fuse"} if chars else BYTE_LEVEL,
        "model": {
            "type": "BPE",
            "vocab": {t.decode() if chars else spell(t): i for i, t in enumerate(tokens)},
            "merges": [f"{spell(a)} {spell(b)}" for a, b in merges(tokens)] if pattern else [],
            "ignore_merges": bool(pattern),  # as tiktoken does, look a whole word up first
            # Not in the vocabulary, so a strange character is an error. With none it would vanish.
            "unk_token": "<unknown character>" if chars else None,
        },
    }


def tokenizer_config(saved: Json) -> Json:
    eot = None if saved["eot"] is None else EOT
    return {
        "tokenizer_class": "PreTrainedTokenizerFast",
        "model_input_names": ["input_ids", "attention_mask"],
        "eos_token": eot,
        "pad_token": eot,
        "padding_side": "left",  # so that a batch of prompts can be continued
        "split_special_tokens": True,  # "<|endoftext|>" in a text stays text, as in training
        "clean_up_tokenization_spaces": False,
    }


def spell(token: bytes) -> str:
    return token.decode("latin-1").translate(SPELLING)


def merges(tokens: list[bytes]) -> list[list[bytes]]:
    """The pair that makes each token. We keep only the tokens, so merge each from its bytes."""
    rank, pairs = {token: i for i, token in enumerate(tokens)}, []
    for token in tokens:
        parts = [bytes([byte]) for byte in token]
        while len(parts) > 2:
            joined = [a + b for a, b in zip(parts, parts[1:])]
            known = [(rank[pair], i) for i, pair in enumerate(joined) if pair in rank]
            if not known:
                break
            _, i = min(known)
            parts[i : i + 2] = [joined[i]]
        if len(parts) == 2:
            pairs.append(parts)
    return pairs
