"""A saved tokenizer (Tokenizer.to_dict) in the format of Hugging Face's tokenizers library."""

Json = dict  # what one of its files holds

EOT = "<|endoftext|>"
# That format spells a visible byte as itself, and the other 68 as the characters from 256 on.
INVISIBLE = [byte for byte in range(256) if not chr(byte).isprintable() or chr(byte) == " "]
SPELLING = {byte: 256 + i for i, byte in enumerate(INVISIBLE)}
BYTE_LEVEL = dict(type="ByteLevel", add_prefix_space=False, trim_offsets=False, use_regex=False)


def tokenizer_json(saved: Json) -> Json:
    """All four tokenizers are BPE there; char and byte just have nothing to merge."""
    tokens = text_tokens(saved)
    by_character = saved["name"] == "char"
    pattern = saved["pattern"]

    pre_tokenizers: list[Json] = []
    pairs = []
    if pattern:
        split = dict(type="Split", pattern={"Regex": pattern}, behavior="Isolated", invert=False)
        pre_tokenizers.append(split)
        pairs = merges(tokens)

    if by_character:
        names = [token.decode() for token in tokens]
    else:
        names = [spell(token) for token in tokens]
        pre_tokenizers.append(BYTE_LEVEL)

    eot = {
        "id": saved["eot"],
        "content": EOT,
        "special": True,
        "single_word": False,
        "lstrip": False,
        "rstrip": False,
        "normalized": False,
    }
    return {
        "version": "1.0",
        "added_tokens": [] if saved["eot"] is None else [eot],
        "pre_tokenizer": {"type": "Sequence", "pretokenizers": pre_tokenizers},
        "decoder": {"type": "Fuse"} if by_character else BYTE_LEVEL,
        "model": {
            "type": "BPE",
            "vocab": {name: i for i, name in enumerate(names)},
            "merges": [f"{spell(left)} {spell(right)}" for left, right in pairs],
            "ignore_merges": bool(pattern),  # as tiktoken does, look a whole word up first
            # Not in the vocabulary, so a strange character is an error. With none it would vanish.
            "unk_token": "<unknown character>" if by_character else None,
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


def text_tokens(saved: Json) -> list[bytes]:
    """The bytes of each token but end-of-text, which is the last."""
    return [bytes.fromhex(token) for token in saved["tokens"][: saved["eot"]]]


def spell(token: bytes) -> str:
    return token.decode("latin-1").translate(SPELLING)


def merges(tokens: list[bytes]) -> list[list[bytes]]:
    """Every pair of tokens that joins into a token, by that token's rank: tiktoken's own rule."""
    vocabulary = set(tokens)
    lengths = sorted({len(token) for token in tokens})
    pairs = []
    for token in tokens:
        for cut in lengths:  # not every position: one token can be thousands of bytes long
            if cut >= len(token):
                break
            if token[:cut] in vocabulary and token[cut:] in vocabulary:
                pairs.append([token[:cut], token[cut:]])
    return pairs
