"""The tokenizer: one byte-level BPE for both languages."""

import unicodedata

from tokenizers import Regex, Tokenizer, decoders, models, normalizers, pre_tokenizers, trainers

SPECIAL_TOKENS = ["[PAD]", "[BOS]", "[EOS]", "[TO TARGET]", "[TO SOURCE]"]  # ids 0 to 4
TAGS = TO_TARGET, TO_SOURCE = 3, 4  # a model of both directions is told which one is wanted


def plain(text: str) -> str:
    """The one spelling that the model sees: composed accents, straight apostrophes, one space."""
    return " ".join(unicodedata.normalize("NFC", text).replace("’", "'").replace("‘", "'").split())


def load_tokenizer(saved: str) -> Tokenizer:
    tokenizer = Tokenizer.from_str(saved)
    tokenizer.encode_special_tokens = True  # a typed "[EOS]" is text; saving forgets this switch
    return tokenizer


def train_tokenizer(sentences: list[str], vocab_size: int, min_count: int = 0) -> Tokenizer:
    """Byte-level BPE: start from the 256 bytes, and keep merging the most frequent neighbours.

    Common words end up as one token and rare ones as several, and no text is ever unknown.
    A token seen under `min_count` times could not be learned, so a small corpus gets fewer.
    """
    tokenizer = Tokenizer(models.BPE())
    tokenizer.normalizer = normalizers.Prepend(" ")  # so the first word looks like any other
    # Merges stay inside a word (with its accents), a digit or a run of punctuation.
    words = Regex(r"[ ']?[\p{L}\p{M}]+| ?\p{N}| ?[^\s\p{L}\p{M}\p{N}]+")
    to_bytes = pre_tokenizers.ByteLevel(add_prefix_space=False, use_regex=False)
    split = pre_tokenizers.Split(words, "isolated")
    tokenizer.pre_tokenizer = pre_tokenizers.Sequence([split, to_bytes])
    tokenizer.decoder = decoders.Sequence([decoders.ByteLevel(), decoders.Strip(" ", 1, 0)])
    trainer = trainers.BpeTrainer(
        vocab_size=vocab_size,
        min_frequency=min_count,
        special_tokens=SPECIAL_TOKENS,
        initial_alphabet=to_bytes.alphabet(),
        show_progress=False,
    )
    tokenizer.train_from_iterator(sentences, trainer)
    return load_tokenizer(tokenizer.to_str())
