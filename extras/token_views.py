"""The demo page's views of a tokenizer, as HTML."""

import html
import json
import unicodedata
from collections.abc import Sequence
from itertools import groupby, islice, pairwise

from tokenizers import Tokenizer

from transformer_translator.vocabulary import plain

MAX_TEXT = 2000  # characters; a page should answer in seconds
SPLIT_CHARACTERS = """<p>Tokens are made of bytes, and a character outside plain English has two to
four. Where training did not meet it often enough to join them, it takes several tokens.</p>"""
Merges = dict[tuple[str, str], int]  # each pair of pieces, and how early training joined it


def complaint(text: str) -> str:
    if len(text) > MAX_TEXT:
        return f"That is {len(text):,} characters, and this page takes {MAX_TEXT:,}."
    return "" if text.strip() else "Type some text first."


def merge_list(tokenizer: Tokenizer) -> Merges:
    merges = json.loads(tokenizer.to_str())["model"]["merges"]
    return {(left, right): rank for rank, (left, right) in enumerate(merges)}


def merge_steps(tokenizer: Tokenizer, text: str) -> list[tuple[str, str, list[str]]]:
    """BPE in slow motion: the two pieces joined at each step, and all the pieces after it.

    Start from bytes. Of all neighbours within a word, join those that training joined first.
    """
    merges, spaced = merge_list(tokenizer), tokenizer.normalizer.normalize_str(text)
    words = [list(word) for word, _ in tokenizer.pre_tokenizer.pre_tokenize_str(spaced)]
    steps = [("", "", [piece for word in words for piece in word])]
    while known := [pair for word in words for pair in pairwise(word) if pair in merges]:
        left, right = min(known, key=merges.__getitem__)
        for word in words:
            for index in range(len(word)):
                if word[index : index + 2] == [left, right]:
                    word[index : index + 2] = [left + right]
        steps.append((left, right, [piece for word in words for piece in word]))
    return steps


def named(text: str) -> str:
    """A character that has no picture of its own, such as an emoji's joiner, gets its name."""
    return "".join(
        f"⟨{unicodedata.name(c, f'U+{ord(c):04X}').lower()}⟩"
        if not c.isprintable() or unicodedata.name(c, "").startswith("VARIATION")
        else c.replace(" ", "␣")
        for c in text
    )


def readable(pieces: Sequence[str], text: str) -> list[str]:
    """The vocabulary writes a sign for each byte, as in Ã±. Show the text's characters instead."""
    text = " " + text  # as the tokenizer has it
    each_byte = ((at, n) for at, char in enumerate(text) for n in range(1, len(char.encode()) + 1))
    labels = []
    for piece in pieces:
        label = ""
        for at, group in groupby(islice(each_byte, len(piece)), key=lambda byte: byte[0]):
            numbers, size = [str(n) for _, n in group], len(text[at].encode())
            which = f"(byte {'+'.join(numbers)} of {size})" if len(numbers) < size else ""
            label += named(text[at]) + which
        labels.append(label)
    return labels


def chips(title: str, labels: Sequence[str], ids: Sequence[int], new: int = -1) -> str:
    """The only place here where a user's text becomes HTML, so the only one that must escape it."""
    boxes = "".join(
        f'<span class="chip{" new" * (n == new)}">{html.escape(label)}<small>{n}</small></span>'
        for label, n in zip(labels, ids, strict=True)
    )
    return f'<b>{html.escape(title)}</b><div class="chips">{boxes}</div>'


def three_ways(tokenizer: Tokenizer, text: str) -> str:
    if problem := complaint(text):
        return problem
    text = plain(text)
    words, subwords = text.split(), tokenizer.encode(text)
    labels = readable(subwords.tokens, text)
    numbers = {word: number for number, word in enumerate(dict.fromkeys(words))}
    views = [
        ("Characters", "Unicode's numbers", list(map(named, text)), list(map(ord, text))),
        ("Words", "numbered as they first appear", words, [numbers[word] for word in words]),
        ("Subwords", "the model's ids; ␣ is a space", labels, subwords.ids),
    ]
    shown = "".join(chips(f"{name}: {len(ids)} ({how})", p, ids) for name, how, p, ids in views)
    return shown + SPLIT_CHARACTERS * any("(byte " in label for label in labels)


def walk(tokenizer: Tokenizer, text: str, step: int) -> tuple[str, int]:
    """The text after so many merges, and how many there are in all."""
    if complaint(text):
        return "", 0
    steps = merge_steps(tokenizer, plain(text))
    step = max(0, min(step, last := len(steps) - 1))
    left, right, pieces = steps[step]
    labels, what = readable(pieces, plain(text)), "one piece for each byte"
    if step:
        merges, made = merge_list(tokenizer), labels[pieces.index(left + right)]
        what = f"{made} is merge {merges[left, right] + 1:,} of the model's {len(merges):,}"
    ids = [tokenizer.token_to_id(piece) or 0 for piece in pieces]
    title = f"Step {step} of {last}: {what}. {len(pieces)} piece{'s' * (len(pieces) > 1)}."
    return chips(title, labels, ids, new=tokenizer.token_to_id(left + right) or -1), last
