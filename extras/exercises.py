"""Build the Transformer yourself, until your own code translates.

    python extras/exercises.py mine

The first time, this writes mine/transformer.py: the real file, with 15 functions left blank. Fill
them in from the top, and run the command again after each. It names the first one that is blank or
wrong, and never changes your file. The real transformer.py is the solution.
"""

import argparse
import ast
import inspect
import math
import re
import sys
import textwrap
import traceback
from collections.abc import Callable
from dataclasses import asdict
from pathlib import Path
from types import ModuleType
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn

sys.path.insert(0, str(Path(__file__).resolve().parents[1]))
import transformer as real
from transformer import BOS, EOS, PAD
from transformer_translator.commands import run_command
from transformer_translator.translator import Translator

SIZES = dict(vocab_size=12, d_model=16, d_ff=24, heads=2, encoder_layers=1, decoder_layers=1)
TOKENS = torch.tensor([[5, 6, 7, 8, EOS], [9, 10, EOS, PAD, PAD], [11, EOS, PAD, PAD, PAD]])
ZERO = 3  # the id of the digit 0, after PAD, BOS and EOS
SENTENCE = "The red house is big."
Check = Callable[[Any], None]
EXERCISES: dict[str, Check] = {}  # in reading order; a check's docstring is the learner's task


class Wrong(Exception):
    """What is wrong with an answer, in words for the learner."""


def exercise(name: str) -> Callable[[Check], Check]:
    return lambda check: EXERCISES.setdefault(name, check)


# --- Comparing an answer with the solution's ---


def close(a: Any, b: Any) -> bool:
    return a.shape == b.shape and torch.allclose(a.float(), b.float(), atol=1e-4, rtol=1e-4)


def compare(got: Any, expected: Any, slips: dict[str, Tensor], hint: str) -> None:
    """`slips` holds what each usual mistake would give. `hint` is for all other mistakes."""
    if isinstance(expected, tuple):
        if not isinstance(got, tuple | list) or len(got) != len(expected):
            raise Wrong(f"it should return {len(expected)} tensors")
        for pair in zip(got, expected, strict=True):
            compare(*pair, slips, hint)
    elif not isinstance(got, Tensor):
        raise Wrong(f"it should return a tensor, but gave {type(got).__name__}")
    elif got.shape != expected.shape:
        raise Wrong(f"expected the shape {list(expected.shape)}, but got {list(got.shape)}. {hint}")
    elif got.dtype != expected.dtype:
        raise Wrong(f"expected the type {expected.dtype}, but got {got.dtype}")
    elif not close(got, expected):
        known = [slip for slip, result in slips.items() if close(got, result)]
        fault = "there are NaNs" if got.isnan().any() else "the values are wrong"
        raise Wrong(known[0] if known else f"{fault}. {hint}")
    elif expected.requires_grad and not got.requires_grad:
        raise Wrong("the values are right, but no gradient flows; stay with torch's operations")


def agree(yours: Any, ours: Any, *args: Any, hint: str, slips: Any = None, **kwargs: Any) -> None:
    """Call both with the same arguments and the same dropout, and compare."""

    def copy(x: Any) -> Any:
        return x.clone() if isinstance(x, Tensor) else x

    def describe(x: Any) -> str:
        return f"a tensor of shape {list(x.shape)}" if isinstance(x, Tensor) else str(x)

    copies = [copy(x) for x in args]
    try:
        torch.manual_seed(0)
        expected = ours(*args, **kwargs)
        torch.manual_seed(0)
        got = yours(*copies, **{name: copy(x) for name, x in kwargs.items()})
        for before, after in zip(args, copies, strict=True):
            if isinstance(before, Tensor) and not close(before, after):
                raise Wrong("it changes its input; write x = x + y, not x += y")
        compare(got, expected, slips or {}, hint)
    except Exception as error:
        given = [*map(describe, args), *(f"{name}={describe(x)}" for name, x in kwargs.items())]
        error.add_note(f"It was called with ({', '.join(given)}).")
        if not isinstance(error, Wrong | AttributeError | NameError):  # a typo needs no hint
            error.add_note(hint)
        raise


def twins(mine: Any, make: Callable[[Any], nn.Module]) -> tuple[Any, Any]:
    """The learner's module and the real one, with the same weights."""
    yours = make(mine)
    torch.manual_seed(0)
    ours = make(real)
    yours.load_state_dict(ours.state_dict())
    return yours, ours


def vectors(*shape: int) -> Tensor:
    return torch.randn(shape, requires_grad=True)


# --- Part I ---


@exercise("sinusoidal_positions")
def check_positions(mine: Any) -> None:
    """Clock i has the angle position / 10,000 ** (2 * i / D). Column 2 * i is its sine, and column
    2 * i + 1 its cosine. D is even here."""
    for positions, width in (torch.arange(5), 8), (torch.tensor([7, 8, 30]), 6):
        right = real.sinusoidal_positions(positions, width)
        sines, cosines = right[:, 0::2], right[:, 1::2]
        from_zero = real.sinusoidal_positions(torch.arange(len(positions)), width)
        slips = {
            "sines and cosines should take turns: sin, cos, sin": torch.cat([sines, cosines], 1),
            "the sine comes before the cosine": torch.stack([cosines, sines], 2).flatten(1),
            "the exponent is 2 * i / D": real.sinusoidal_positions(positions, 2 * width)[:, :width],
            "use the positions given: they need not start at 0": from_zero,
        }
        hint = "The first clock turns by 1 radian a position, and each next one more slowly."
        pair = mine.sinusoidal_positions, real.sinusoidal_positions
        agree(*pair, positions, width, slips=slips, hint=hint)


@exercise("PlainEmbedding.look_up")
def check_look_up(mine: Any) -> None:
    """Take each token's row of self.table, and multiply it by sqrt(D), or the positions would
    drown it out."""
    yours, ours = twins(mine, lambda module: module.PlainEmbedding(12, 16))
    slips = {"the factor sqrt(D) is missing": ours.table[TOKENS]}
    agree(yours.look_up, ours.look_up, TOKENS, slips=slips, hint="The table is [V, D].")


@exercise("attention")
def check_attention(mine: Any) -> None:
    """A score is the dot product of a query and a key, divided by sqrt(E). A softmax turns each
    query's scores into weights that add up to 1, and its answer is the values' weighted sum. Where
    the mask is False, the weight must be 0. "..." stands for any number of dimensions."""
    hints = {
        (3,): "Each query's weights add up to 1.",
        (3, 2): "More dimensions may come first, so count from the end: -1, -2.",
        (): "There may be no batch dimension, so count from the end: -1, -2.",
    }
    for batch, hint in hints.items():
        query, key, value = (vectors(*batch, length, 8) for length in (4, 5, 5))
        scores = query @ key.mT / math.sqrt(8)
        slips = {
            "the scale is missing: divide the scores by sqrt(E)": (scores * 8**0.5).softmax(-1),
            "divide the scores by sqrt(E), not by E": (scores / 8**0.5).softmax(-1),
            "the softmax is over the wrong axis: the queries', not the keys'": scores.softmax(-2),
            "the softmax is over the wrong axis: the first, not the keys'": scores.softmax(0),
            "the softmax is missing": scores,
        }
        slips = {slip: weights @ value for slip, weights in slips.items()}
        agree(mine.attention, real.attention, query, key, value, slips=slips, hint=hint)
        one_row = (torch.arange(5) < 3).expand(*batch, 1, 5)
        for mask in torch.ones(4, 5).tril().bool(), one_row:
            slips = {
                "the mask leaks: hidden keys still get weight": scores.softmax(-1),
                "the mask leaks: a score of 0 still gets weight": (scores * mask).softmax(-1),
                "the mask leaks: adding True or False hides nothing": (scores + mask).softmax(-1),
                "mask before the softmax, or the weights do not add up": scores.softmax(-1) * mask,
                "the mask is inverted: True means may attend": (scores - 1e9 * mask).softmax(-1),
            }
            slips = {slip: weights @ value for slip, weights in slips.items()}
            hint = "True means may attend; a hidden key needs a score whose exp() is 0."
            agree(mine.attention, real.attention, query, key, value, mask, slips=slips, hint=hint)


@exercise("padding_mask")
def check_padding_mask(mine: Any) -> None:
    """True for a real token, and False for PAD."""
    slips = {"the mask is inverted: True means may attend": ~real.padding_mask(TOKENS)}
    hint = "Only PAD is hidden, and one row serves all queries."
    agree(mine.padding_mask, real.padding_mask, TOKENS, slips=slips, hint=hint)


@exercise("causal_mask")
def check_causal_mask(mine: Any) -> None:
    """Query i stands at position start + i. It may see the keys at positions 0 to start + i."""
    for start in 0, 2:
        ones = torch.ones(1, 5, start + 5, dtype=torch.bool)
        slips = {
            "the mask is inverted: True means may attend": ones.triu(start + 1),
            "the mask leaks: it shows the future, and hides the past": ones.triu(start),
            "the mask leaks: each query sees one token of the future": ones.tril(start + 1),
            "a query may see its own position too": ones.tril(start - 1),
            "the `start` earlier tokens come first, and all queries see them": ones.tril(),
        }
        hint = "There is a row for each token, and a column for each position from 0 on."
        agree(mine.causal_mask, real.causal_mask, TOKENS, start, slips=slips, hint=hint)


@exercise("BatchedAttention.forward")
def check_batched_heads(mine: Any) -> None:
    """Do what SingleHeadAttention does, but split the queries, keys and values into heads before
    attention(), and join the heads' answers side by side before self.output. All heads share the
    mask, which is None or has three dimensions, and then needs a fourth for the heads."""
    yours, ours = twins(mine, lambda module: module.BatchedAttention(16, 2))
    x, memory = vectors(3, 4, 16), vectors(3, 5, 16)
    heads = [ours.split_heads(linear(x)) for linear in (ours.query, ours.key, ours.value)]
    answers, _ = real.attention(*heads)
    slips = {
        "swap H and Q back before you join the heads": ours.output(answers.reshape(x.shape)),
        "self.output is missing": answers.transpose(1, 2).flatten(2),
    }
    agree(yours, ours, x, slips=slips, hint="attention() should get [B, H, L, E].")
    hint = "The queries come from x, and both keys and values from memory."
    agree(yours, ours, x, memory, slips={f"memory is not used. {hint}": ours(x)}, hint=hint)
    hint = "A mask [B, Q, M] needs a dimension for the heads: [B, 1, Q, M]."
    slips = {"the mask leaks: it does not reach attention()": ours(x, memory)}
    agree(yours, ours, x, memory, mask=real.padding_mask(TOKENS), slips=slips, hint=hint)
    agree(yours, ours, memory, mask=real.causal_mask(TOKENS), hint=hint)


@exercise("FeedForward.forward")
def check_feed_forward(mine: Any) -> None:
    """self.hidden, then a ReLU, then self.output."""
    (yours, ours), x = twins(mine, lambda module: module.FeedForward(16, 24)), vectors(3, 4, 16)
    slips = {
        "without the ReLU, two linear layers are no more than one": ours.output(ours.hidden(x)),
        "no ReLU comes after self.output": ours(x).relu(),
    }
    agree(yours, ours, x, slips=slips, hint="The ReLU stands between the two layers.")


@exercise("AddAndNorm.forward")
def check_add_and_norm(mine: Any) -> None:
    """Run the sublayer, with *args and **kwargs, put its result through dropout, and add that to
    x. If self.pre_norm, the norm acts on the sublayer's input only; otherwise on the sum."""
    yours, ours = twins(
        mine,
        lambda module: module.AddAndNorm(
            real.SingleHeadAttention(16), nn.LayerNorm(16), dropout=0.5, pre_norm=True
        ),
    )
    x, norm, layer = vectors(3, 4, 16), ours.norm, ours.sublayer
    slips = {
        "with pre_norm, only the sublayer's input is normalised": norm(x + layer(x)),
        "without pre_norm, the sum is normalised": x + layer(norm(x)),
        "add to x itself, not to its norm": norm(x) + layer(norm(x)),
        "the result is not added to x": layer(norm(x)),
    }
    for pre_norm in True, False:
        yours.pre_norm = ours.pre_norm = pre_norm
        agree(yours.eval(), ours.eval(), x, slips=slips, hint=f"self.pre_norm is {pre_norm}.")
        hint = "Hand *args and **kwargs to the sublayer, as they are."
        agree(yours, ours, x, vectors(3, 5, 16), mask=real.padding_mask(TOKENS), hint=hint)
        agree(yours.train(), ours.train(), x, hint="Dropout acts on the sublayer's result only.")


@exercise("DecoderBlock.forward")
def check_decoder_block(mine: Any) -> None:
    """Three sublayers in a row, as EncoderBlock has two: self-attention, cross-attention to the
    memory, and feed-forward. Each attention gets its own mask, and both get **options."""
    yours, ours = twins(mine, lambda m: m.DecoderBlock(m.PlainConfig(**SIZES)).eval())
    x, memory = vectors(3, 4, 16), vectors(3, 5, 16)
    masks = dict(target_mask=real.causal_mask(TOKENS[:, :4]), source_mask=real.padding_mask(TOKENS))
    slips = {f"{m} leaks: it is not used": ours(x, memory, **masks | {m: None}) for m in masks}
    hint = "Each sublayer works on the last one's result, and does its own Add & Norm."
    agree(yours, ours, x, memory, slips=slips, hint=hint, **masks)

    options = []

    def take_option(layer: nn.Module, args: Any, kwargs: Any) -> tuple[Any, Any]:
        options.append(kwargs.pop("option", None))
        return args, kwargs

    for attention in yours.self_attention, yours.cross_attention:
        attention.register_forward_pre_hook(take_option, with_kwargs=True)
    yours(x, memory, option=1, **masks)
    if options != [1, 1]:
        raise Wrong("both attentions must get **options")


def check_search(search: Any, yours: Any, ours: Any, *, cached: bool) -> None:
    """Try sentences that end at different times, that never would, and that would at once."""
    decode, calls, bias = yours.decode, [], torch.zeros(SIZES["vocab_size"])

    def watched(prefix: Tensor, *args: Any, **kwargs: Any) -> Tensor:
        calls.append(prefix)
        if len(calls) > 80:
            raise Wrong("it never stops; a sentence is done when it has an EOS")
        if cached and prefix.size(-1) > 1:
            raise Wrong("with a cache, model.decode() should get only the newest token, [B, 1]")
        return decode(prefix, *args, **kwargs)

    yours.decode = watched
    # An untrained model repeats one token, which would hide mistakes. So scramble its scores.
    yours.embedding.logits = ours.embedding.logits = lambda x: 5 * x[..., : len(bias)] % 1 + bias
    counting = "next_log_probs() wants each row's limit, and the tokens written, not counting BOS."
    going_on = "Start from BOS, and go on until every sentence has ended."
    if cached:
        going_on += " Pass the same KVCache at every step."
    for liking in 0, -100, 100:
        bias[EOS] = liking
        calls.clear()
        got, expected = search(yours, TOKENS), real.plain_search(ours, TOKENS)
        if not isinstance(got, list) or not all(isinstance(row, list) for row in got):
            raise Wrong("it should return a list of lists of ints; tolist() makes one")
        if any(BOS in row or EOS in row for row in got):
            raise Wrong("leave out BOS, and cut each row before its first EOS")
        if got != expected:
            pairs = zip(got, expected, strict=False)
            only_the_ends_differ = all(a[: len(b)] == b[: len(a)] for a, b in pairs)
            hint = counting if only_the_ends_differ else going_on
            raise Wrong(f"expected {expected},\nbut got {got}.\n{hint}")


@exercise("plain_search")
def check_plain_search(mine: Any) -> None:
    """Encode the source once. Start each row's prefix with BOS. Then decode the prefix, ask
    next_log_probs() below, and append the likeliest token, until every row has an EOS. Give
    next_log_probs() the number of tokens written, not counting BOS, and length_limits(source).
    A row that has ended may go on with the others; cut it at its first EOS when you return."""
    models = twins(mine, lambda m: m.PlainTransformer(m.PlainConfig(**SIZES)).eval())
    check_search(mine.plain_search, *models, cached=False)


@exercise("shift_right")
def check_shift_right(mine: Any) -> None:
    """Put BOS before each row, and drop the last column."""
    slips = {
        "nothing has moved, so the decoder would be shown its answers": TOKENS,
        "the first column should be BOS": F.pad(TOKENS[:, :-1], (1, 0), value=PAD),
        "drop the last column, not the first": F.pad(TOKENS[:, 1:], (1, 0), value=BOS),
    }
    hint = "Column t + 1 of the result is column t of the target."
    agree(mine.shift_right, real.shift_right, TOKENS, slips=slips, hint=hint)


@exercise("smoothed_loss")
def check_loss(mine: Any) -> None:
    """A token's loss is (1 - smoothing) times -log p of the true token, plus smoothing times the
    mean of -log p over all V tokens. Add up the losses, except where the target is PAD. The targets
    may be [B, T] or [N]."""
    batch = vectors(3, 5, 12).log_softmax(dim=-1)
    cases = {
        "Take each true token's log-probability.": (batch, TOKENS, 0.0),
        "The smoothing is spread over all V tokens, the true one too.": (batch, TOKENS, 0.1),
        "The targets may have any shape.": (batch.flatten(0, 1), TOKENS.flatten(), 0.3),
    }
    for hint, (log_probs, targets, smoothing) in cases.items():
        right = real.smoothed_loss(log_probs, targets, smoothing)
        each = F.cross_entropy(batch.mT, TOKENS, reduction="none", label_smoothing=smoothing)
        slips = {
            "the sign is wrong: the loss is -log p": -right,
            "padding must not count": each.sum(),
            "return the sum, not the mean": right / (targets != PAD).sum(),
            "return the sum, not the mean of all places": right / targets.numel(),
            "the smoothing is not used": real.smoothed_loss(log_probs, targets, 0),
        }
        pair = mine.smoothed_loss, real.smoothed_loss
        agree(*pair, log_probs, targets, smoothing, slips=slips, hint=hint)


def numbers(count: int) -> tuple[Tensor, Tensor]:
    """Random numbers of four digits, and the same backwards. Both end in EOS."""
    digits = ZERO + torch.randint(10, (count, 4))
    return F.pad(digits, (0, 1), value=EOS), F.pad(digits.flip(1), (0, 1), value=EOS)


def spell(tokens: list[int]) -> str:
    return "".join(str(token - ZERO) for token in tokens)


def learn_to_reverse(mine: Any) -> None:
    print("\nPart I is done. Your model now learns to write numbers backwards:", flush=True)
    sizes = SIZES | dict(vocab_size=ZERO + 10, d_model=32, d_ff=32, heads=4, dropout=0.0)
    model = mine.PlainTransformer(mine.PlainConfig(**sizes))
    optimizer = torch.optim.Adam(model.parameters(), lr=5e-3, betas=(0.9, 0.98))
    for step in range(40, 601, 40):
        losses = [mine.training_step(model, optimizer, *numbers(32)) for _ in range(40)]
        source, target = numbers(20)
        answers = mine.plain_search(model, source)
        right = sum(a == b for a, b in zip(answers, target[:, :-1].tolist(), strict=True))
        example = f"{spell(source[0, :-1].tolist())} -> {spell(answers[0])}"
        print(f"    step {step}: loss {losses[-1]:.2f}, {right} of 20 right; {example}")
        if right >= 18:
            print()
            return
    raise Wrong("the model does not learn; does a gradient get lost, in .detach() or .item()?")


# --- Part II ---


@exercise("rotate")
def check_rotate(mine: Any) -> None:
    """Hand i has its tip at (x[..., i], x[..., i + E / 2]): the first half of a vector says how far
    across, and the second how far up. Turn it anticlockwise by position / base ** (2 * i / E)
    radians, and keep that layout. The rows of x stand at positions start, start + 1, ..."""
    x = vectors(3, 2, 5, 8)
    order, mirror = torch.arange(8).view(4, 2).T.flatten(), torch.tensor([1] * 4 + [-1] * 4)
    neighbours = real.rotate(x[..., order])[..., order.argsort()]
    slips = {
        "pair column i with column i + E / 2, not with its neighbour": neighbours,
        "the hands turn the wrong way": real.rotate(x * mirror) * mirror,
    }
    hint = "A turn takes (a, b) to (a cos - b sin, a sin + b cos)."
    agree(mine.rotate, real.rotate, x, slips=slips, hint=hint)
    agree(mine.rotate, real.rotate, x, start=3, hint="The first row stands at position `start`.")
    agree(mine.rotate, real.rotate, x, base=50, hint="The speeds depend on `base`.")
    agree(mine.rotate, real.rotate, x[0], hint="Count dimensions from the end: L is -2.")


@exercise("KVCache.extend")
def check_cache(mine: Any) -> None:
    """self.prefix[layer] holds the layer's (keys, values), or nothing at its first call. Put the
    new ones after the old, along the tokens, store the pair, and return it. Leave self.length to
    the model."""
    yours, ours, layers = mine.KVCache(), real.KVCache(), [nn.Identity(), nn.Identity()]
    hint = "Each layer keeps its own keys and values, and they grow along dimension -2."
    for length in 2, 1, 1:
        for layer in layers:
            key, value = torch.randn(2, 3, 2, length, 8)
            old_key = ours.prefix.get(layer, [key[:, :, :0]])[0]
            slips = {"the new tokens go after the old": torch.cat([key, old_key], dim=-2)}
            agree(yours.extend, ours.extend, layer, key, value, slips=slips, hint=hint)
            if layer not in yours.prefix:
                raise Wrong("store the keys and values in self.prefix[layer]")
            compare(yours.prefix[layer], ours.prefix[layer], {}, "Store what you return.")
    if yours.length:
        raise Wrong("leave self.length alone: the model counts once for all its layers")


@exercise("greedy_search")
def check_greedy_search(mine: Any) -> None:
    """As plain_search(), but make one KVCache, and give model.decode() that and only the newest
    token. Take it that the model can cache. It is up to you whether finished rows leave the batch:
    if they do, so must their rows of memory, mask, limits and cache (see its select_ methods)."""
    models = twins(mine, lambda m: m.Transformer(m.Config(**SIZES)).eval())
    check_search(mine.greedy_search, *models, cached=True)


def translate(mine: Any) -> None:
    print("\nAll are done. Your code now runs the starter's trained weights:", flush=True)
    starter = Translator.load("starter", "cpu")
    model = mine.Transformer(mine.Config(**asdict(starter.model.config)))
    model.load_state_dict(starter.model.state_dict())
    source = starter.pad([starter.encode(SENTENCE)])
    (got,), (expected,) = mine.greedy_search(model.eval(), source), starter.search(source, 1)
    print(f"    {SENTENCE} -> {starter.decode(got)}")
    if got != expected:
        raise Wrong(f"the real file writes: {starter.decode(expected)}")


MILESTONES = {"smoothed_loss": learn_to_reverse, "greedy_search": translate}  # after which exercise


# --- The learner's file ---


def functions(text: str) -> dict[str, ast.FunctionDef]:
    """A file's functions, and its methods as Class.method."""
    found = {}
    for node in ast.parse(text).body:
        if isinstance(node, ast.FunctionDef):
            found[node.name] = node
        elif isinstance(node, ast.ClassDef):
            methods = [inner for inner in node.body if isinstance(inner, ast.FunctionDef)]
            found |= {f"{node.name}.{method.name}": method for method in methods}
    return found


def task(name: str, indent: str = "") -> str:
    """What an exercise asks for, in lines that never break inside a formula."""
    words = " ".join((EXERCISES[name].__doc__ or "").split())
    glued = re.sub(r" ([-+*/]+) ", r"~\1~", words)
    margins: Any = dict(initial_indent=indent, subsequent_indent=indent, break_on_hyphens=False)
    return textwrap.fill(glued, 100, **margins).replace("~", " ")


def with_own_attention(text: str) -> str:
    """Make the full model call attention() instead of torch's kernel: the learner's must run."""
    start = text.index("# This is attention() of section 2 as one call")
    end = text.index("(query, key, value, mask)", start)
    comment = "# The real file calls torch's fast kernel here. Yours calls your own attention()."
    return f"{text[:start]}{comment}\n        answers, _ = attention{text[end:]}"


def blanked(text: str) -> str:
    """The text with each exercise's body replaced by its task. Signatures and docstrings stay."""
    lines, found = text.splitlines(), functions(text)
    for number, name in reversed([*enumerate(EXERCISES, 1)]):  # from the end: lines keep numbers
        function, first = found[name], found[name].body[0]
        start = first.end_lineno if ast.get_docstring(function) else first.lineno - 1
        indent = " " * first.col_offset
        comment = [f"{indent}# Exercise {number}", task(name, f"{indent}# ")]
        lines[start : function.end_lineno] = [*comment, f"{indent}raise NotImplementedError"]
    return "\n".join(lines) + "\n"


def load(path: Path) -> ModuleType:
    """Import the file as it is now. Python's own import may reuse a copy from a second ago."""
    mine = sys.modules["my_transformer"] = ModuleType("my_transformer")
    exec(compile(path.read_bytes(), path, "exec"), vars(mine))
    return mine


def explain(error: BaseException, path: Path) -> str:
    """What went wrong; for an exception of the learner's code, also at which of its lines."""
    frames = [f for f in traceback.extract_tb(error.__traceback__) if f.filename == str(path)]
    if isinstance(error, Wrong):
        return "\n".join([str(error), *getattr(error, "__notes__", [])])
    return "".join(traceback.format_list(frames) + traceback.format_exception_only(error)).rstrip()


def check_all(path: Path) -> None:
    """Go through the exercises in order, and exit at the first that is not right."""
    heading, name = f"{path} does not run", ""
    try:
        mine = load(path)
        found = functions(path.read_text(encoding="utf-8-sig"))
        for number, (name, check) in enumerate(EXERCISES.items(), 1):
            place = f"{path}:{found[name].lineno}" if name in found else path
            heading = f"Exercise {number} of {len(EXERCISES)}, {name} ({place})"
            torch.manual_seed(0)
            check(mine)
            print(f"ok {number:2}. {name}", flush=True)
            if name in MILESTONES:
                heading = "Each part passed alone, but together they fail"
                torch.manual_seed(0)
                MILESTONES[name](mine)
    except NotImplementedError as error:
        if str(error) or not name:  # torch raises it too, but says why
            sys.exit(f"\n{heading}:\n{explain(error, path)}")
        sys.exit(f"\n{heading}, is blank:\n{task(name)}")
    except (Exception, SystemExit) as error:
        sys.exit(f"\n{heading}:\n{explain(error, path)}")


def command() -> None:
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter
    )
    parser.add_argument("folder", type=Path, help="where your transformer.py is, or is to be")
    folder = parser.parse_args().folder
    path = folder if folder.is_file() else folder / "transformer.py"
    if not path.exists():
        folder.mkdir(parents=True, exist_ok=True)
        path.write_text(blanked(with_own_attention(inspect.getsource(real))), encoding="utf-8")
        print(f"Wrote {path}. Read it from the top, fill in the blanks, and run this again.")
        print("Twelve are in Part I, and three in Part II. For a GPU, give new tensors a device=.")
    check_all(path)


def main() -> None:
    run_command(command)


if __name__ == "__main__":
    main()
