"""The exercises, as a learner meets them: blank, wrong in the usual ways, and right in new ways."""

# ruff: noqa: E501  (the tables hold a case, or a line of code, on each line)

import inspect
import re
import sys
import textwrap
from pathlib import Path

import pytest
import torch

import transformer
from extras import exercises

SOLUTION = exercises.with_own_attention(inspect.getsource(transformer))
MINE = Path("mine/transformer.py")
SOURCES = {
    name: "".join(SOLUTION.splitlines(True)[node.lineno - 1 : node.end_lineno])
    for name, node in exercises.functions(SOLUTION).items()
}
SCALE, HIDE = " / math.sqrt(query.size(-1))", "scores.masked_fill(~mask, -math.inf)"
# For each exercise: a piece of the solution, a slip in its place, and what the learner is told.
SLIPS = {
    "sinusoidal_positions": [
        ("torch.stack([angles.sin(), angles.cos()]", "torch.stack([angles.cos(), angles.sin()]", "sine comes"),
        ("torch.stack(", "torch.cat(", "take turns"),
        ("d_model, 2,", "d_model // 2, 1,", r"exponent is 2 \* i"),
        ("positions[:, None]", "torch.arange(len(positions))[:, None]", "need not start at 0"),
        ("hands.flatten(1)", "hands", r"shape \[5, 8\], but got \[5, 4, 2\]"),
    ],
    "PlainEmbedding.look_up": [
        (" * math.sqrt(self.table.size(1))", "", r"sqrt\(D\) is missing"),
        ("size(1)", "size(0)", "values are wrong"),
        ("self.table)", "self.table.data)", "no gradient"),
    ],
    "attention": [
        (SCALE, "", "scale is missing"),
        (SCALE, " / query.size(-1)", "not by E"),
        ("softmax(dim=-1)", "softmax(dim=1)", "wrong axis"),
        ("softmax(dim=-1)", "softmax(dim=2)", "wrong axis"),
        ("transpose(-2, -1)", "transpose(1, 2)", "count from the end"),
        (HIDE, "scores", "leaks"),
        (HIDE, "scores.masked_fill(~mask, 0)", "leaks"),
        ("~mask, -math.inf", "mask, -1e9", "inverted"),
        ("~mask", "mask", "inverted"),
        ("@ value, weights", "@ value", "2 tensors"),
        ("@ value, weights", "@ value, scores", "values are wrong"),
    ],
    "padding_mask": [
        ("!=", "==", "inverted"),
        ("[:, None, :]", "", r"shape \[3, 1, 5\], but got \[3, 5\]"),
        ("[:, None, :]", "[:, None, :].float()", "type torch.bool"),
    ],
    "causal_mask": [
        (">= positions", "<= positions", "leaks"),
        (">= positions", "+ 1 >= positions", "leaks"),
        (">= positions", "> positions", "own position"),
        ("[start:, None]", "[: tokens.size(1), None]", "earlier tokens"),
    ],
    "BatchedAttention.forward": [
        (".transpose(-3, -2).flatten(-2)", ".reshape(x.shape)", "swap H and Q"),
        ("self.output(", "(", "self.output is missing"),
        ("x if memory is None else memory", "x", "memory is not used"),
        ("value, mask)", "value)", "leaks"),
        ("mask.unsqueeze(-3)", "mask", "dimension for the heads"),
    ],
    "FeedForward.forward": [("F.relu", "", "without the ReLU"), ("return", "", "gave NoneType")],
    "AddAndNorm.forward": [
        ("return x + ", "return ", "not added"),
        ("return x + ", "return self.norm(x) + ", "x itself"),
        ("if self.pre_norm", "if True", "without pre_norm"),
        ("self.dropout", "", "Dropout"),
        (", **kwargs)", ")", "kwargs"),
        ("return x + ", "return x.add_(1) + ", "changes its input"),
    ],
    "DecoderBlock.forward": [
        ("mask=target_mask, ", "", "target_mask leaks"),
        ("mask=source_mask, ", "", "source_mask leaks"),
        ("x = self.cross", "x = x + self.cross", "own Add & Norm"),
        ("source_mask, **options", "source_mask", "options"),
    ],
    "plain_search": [
        (".all()", ".any()", "EOS|not in list"),
        ("prefix.size(1) - 1", "prefix.size(1)", "not counting BOS"),
        ("row[1 : row.index(EOS)]", "row[1:]", "before its first EOS"),
        ("not (prefix == EOS).any(dim=1).all()", "True", "never stops"),
        ("argmax", "argmin", "never stops"),
    ],
    "shift_right": [
        ("value=BOS", "value=0", "should be BOS"),
        ("[:, :-1]", "[:, 1:]", "not the first"),
        ("[:, :-1]", "", "shape"),
    ],
    "smoothed_loss": [
        (".masked_fill(targets == PAD, 0)", "", "padding must not count"),
        (".sum()", ".mean()", "not the mean"),
        ("return ", "return -", "sign"),
        ("log_probs.mean", "log_probs.sum", "spread over all V"),
    ],
    "rotate": [
        ("angles.sin()", "-angles.sin()", "wrong way"),
        ("start, start + ", "", "`start`"),
        ("base **", "10_000 **", "`base`"),
        ("+ x.size(-2)", "+ x.size(2)", "from the end"),
    ],
    "KVCache.extend": [
        ("[old_key, key]", "[key, old_key]", "after the old"),
        ("dim=-2", "dim=1", "dimension -2"),
        ("self.prefix[layer] = key, value", "", "store"),
        ("return", "self.length += 1; return", "self.length"),
    ],
    "greedy_search": [
        ("if not _can_cache(model)", "if True", "only the newest token"),
        ("source_mask, cache)", "source_mask, KVCache())", "KVCache|never stops"),
        ("cache.length - 1", "cache.length", "not counting BOS"),
        ("limits[sentences]", "limits[: len(sentences)]", "limit"),
        ("cache.select_prefixes(keep)", "", "Sizes of tensors"),
    ],
}  # fmt: skip
# Right answers that are not the solution's.
OTHER_WAYS = {
    "sinusoidal_positions": """
        angles = [[p / 10_000 ** (i / d_model) for i in range(0, d_model, 2)] for p in positions.tolist()]
        return torch.tensor([[f(a) for a in row for f in (math.sin, math.cos)] for row in angles])""",
    "PlainEmbedding.look_up": "return self.table[tokens] * self.table.shape[-1] ** 0.5",
    "attention": """
        scores = torch.einsum("...qe,...me->...qm", query, key) * key.shape[-1] ** -0.5
        weights = F.softmax(scores if mask is None else torch.where(mask, scores, -1e9), -1)
        return torch.matmul(weights, value), weights""",
    "padding_mask": "return tokens.ne(PAD).unsqueeze(1)",
    "causal_mask": "return torch.ones(1, tokens.size(1), start + tokens.size(1)).tril(start) > 0",
    "BatchedAttention.forward": """
        seen = x if memory is None else memory
        parts = [t.split(self.d_head, -1) for t in (self.query(x), self.key(seen), self.value(seen))]
        return self.output(torch.cat([attention(*head, mask)[0] for head in zip(*parts)], -1))""",
    "FeedForward.forward": "return self.output(self.hidden(x).clamp(min=0))",
    "AddAndNorm.forward": """
        y = self.sublayer(self.norm(x) if self.pre_norm else x, *args, **kwargs)
        y = x + F.dropout(y, self.dropout.p, self.training)
        return y if self.pre_norm else self.norm(y)""",
    "DecoderBlock.forward": """
        y = self.self_attention(x, None, mask=target_mask, **options)
        return self.feed_forward(self.cross_attention(y, memory=memory, mask=source_mask, **options))""",
    "plain_search": """
        results = []
        for row in source[:, None]:
            encoded, text = model.encode(row), [BOS]
            while text[-1] != EOS:
                x = model.decode(torch.tensor([text]), *encoded)
                text.append(int(next_log_probs(model, x, len(text) - 1, length_limits(row)).argmax()))
            results.append(text[1:-1])
        return results""",
    "shift_right": "return torch.cat([torch.full((len(target), 1), BOS), target[:, :-1]], dim=1)",
    "smoothed_loss": """
        wanted = F.one_hot(targets, log_probs.size(-1)) * (1 - smoothing) + smoothing / log_probs.size(-1)
        return -(wanted * log_probs)[targets != PAD].sum()""",
    "rotate": """
        half = x.size(-1) // 2
        angles = torch.outer(torch.arange(x.size(-2)) + start, base ** -(torch.arange(half) / half))
        z = torch.complex(x[..., :half], x[..., half:]) * torch.exp(1j * angles)
        return torch.cat([z.real, z.imag], -1)""",
    "KVCache.extend": """
        old = self.prefix.get(layer, [key[:, :, :0]] * 2)
        self.prefix[layer] = [torch.cat(pair, 2) for pair in zip(old, (key, value))]
        return self.prefix[layer]""",
    "greedy_search": """
        encoded, cache, text = model.encode(source), KVCache(), torch.full((len(source), 1), BOS)
        while not all(EOS in row for row in text):
            x = model.decode(text[:, -1:], *encoded, cache=cache)
            log_probs = next_log_probs(model, x, text.size(1) - 1, length_limits(source))
            text = torch.cat([text, log_probs.argmax(-1, keepdim=True)], 1)
        return [row[1 : row.index(EOS)] for row in text.tolist()]""",
}  # fmt: skip


@pytest.fixture
def check(run_main, capsys):
    """Run the command, perhaps on a new text. Returns what it printed, and its last words."""

    def run(text=None):
        if text is not None:
            MINE.parent.mkdir(exist_ok=True)
            MINE.write_text(text, encoding="utf-8")
        try:
            return run_main(exercises, "mine"), None
        except SystemExit as stop:
            return capsys.readouterr().out, stop.code

    return run


def fill(text, body):
    """Fill in the first blank."""
    indent = re.search("( +)raise NotImplementedError", text)[1]
    body = textwrap.indent(textwrap.dedent(body).strip(), indent)
    return text.replace(f"{indent}raise NotImplementedError", body, 1)


def test_the_file_is_written_once_with_docstrings_and_without_solutions(check):
    printed, message = check()
    assert "Wrote" in printed and "Exercise 1 of 15, sinusoidal_positions" in message
    text = MINE.read_text(encoding="utf-8")
    blanks = exercises.functions(text)
    assert [*exercises.EXERCISES] == [name for name in blanks if name in exercises.EXERCISES]
    for name in exercises.EXERCISES:
        *docstring, last = blanks[name].body
        assert last.exc.id == "NotImplementedError"
        assert len(docstring) == ('"""' in SOURCES[name])
    assert f"transformer.py:{blanks['sinusoidal_positions'].lineno}), is blank" in message
    assert max(map(len, text.splitlines())) <= 100
    assert "Wrote" not in check(text + "# mine\n")[0]
    assert MINE.read_text(encoding="utf-8") == text + "# mine\n"


def test_other_right_answers_learn_and_then_translate_with_their_own_attention(check, starter):
    check()
    text = MINE.read_text(encoding="utf-8")
    for name in exercises.EXERCISES:
        if name == "BatchedAttention.forward":
            printed, message = check(text)
            assert printed.count("ok ") == 5 and f"6 of 15, {name}" in message
        spy = "globals()['last_width'] = query.size(-1)\n" if name == "attention" else ""
        text = fill(text, spy + textwrap.dedent(OTHER_WAYS[name]))
    printed, message = check(text)
    assert message is None and re.search(r"(18|19|20) of 20 right", printed)
    (translation,) = starter.translate_sentences([exercises.SENTENCE], beam=1)
    assert printed.endswith(f"-> {translation}\n")
    config = starter.model.config
    assert sys.modules["my_transformer"].last_width == config.d_model // config.heads


@pytest.mark.parametrize(
    "name, old, new, hint", [(name, *slip) for name in exercises.EXERCISES for slip in SLIPS[name]]
)
def test_a_slip_gets_its_hint(name, old, new, hint):
    """The slip is laid over the solution, which saves compiling the whole file for each."""
    assert old in SOURCES[name]
    mine = type(transformer)("mine")
    vars(mine).update(vars(transformer))
    owner, _, function = name.rpartition(".")
    source = SOURCES[name].replace(old, new)
    exec(f"class {owner}({owner}):\n{source}" if owner else source, vars(mine))
    torch.manual_seed(0)
    with pytest.raises(Exception) as caught:
        exercises.EXERCISES[name](mine)
    assert re.search(hint, exercises.explain(caught.value, MINE))


@pytest.mark.parametrize("line", ["return key @ nothing", "return (", "raise SystemExit(0)"])
def test_a_learners_exception_shows_its_line(line, check):
    text = fill(exercises.blanked(SOLUTION), line)
    number = [row.strip() for row in text.splitlines()].index(line) + 1
    _, message = check(text)
    assert f'transformer.py", line {number}' in message and line in message
    assert "exercises.py" not in message


def test_a_fault_that_shows_only_at_full_size_fails_the_translation(check, monkeypatch):
    monkeypatch.delitem(exercises.MILESTONES, "smoothed_loss")
    fault = "return weights @ value * (query.size(-1) <= 8), weights"
    printed, message = check(SOLUTION.replace("return weights @ value, weights", fault))
    assert printed.count("ok ") == 15 and "the real file writes" in message
