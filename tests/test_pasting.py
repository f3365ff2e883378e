"""Pieces of transformer.py, used in the ways that people use them in their own code."""

import ast
import inspect
import math
import re
import sys
import types
import warnings
from pathlib import Path

import pytest
import torch
from torch.testing import assert_close

import transformer
from transformer import (
    BatchedAttention,
    Config,
    KVCache,
    MultiHeadAttention,
    PerHeadAttention,
    SingleHeadAttention,
)

CAUSAL = torch.tril(torch.ones(5, 5))
SIZES = dict(vocab_size=9, d_model=8, d_ff=8, heads=2, encoder_layers=1, decoder_layers=1)
TEXT = inspect.getsource(transformer)
IMPORTS, *SECTIONS = re.split(r"^# =+\n(?=# \d+\.)", TEXT, flags=re.MULTILINE)
EXAMPLES = {
    1: "PlainEmbedding(9, 8)(ids)",
    2: "attention(x, x, x, padding_mask(ids) & causal_mask(ids))",
    3: "PerHeadAttention(8, 2)(x), BatchedAttention(8, 2)(x)",
    4: "final_norm(config := PlainConfig(**sizes))(EncoderBlock(config)(x))",
    5: "PlainTransformer(PlainConfig(**sizes))(ids, ids)",
    6: "plain_search(PlainTransformer(PlainConfig(**sizes)).eval(), ids)",
    7: "smoothed_loss(x, shift_right(ids), 0.1)",
    8: "SwiGLU(8, 8)(rotate(x))",
    9: "MultiHeadAttention(8, 2, rotary_base=100)(x, cache=KVCache())",
    10: "EncoderBlock(Config(**sizes, attention='single'))(x, cache=None)",
    11: "beam_search(Transformer(Config(**sizes)).eval(), ids)",
    12: "generate(DecoderOnlyTransformer(Config(**sizes)).eval(), [[3]], max_new_tokens=2)",
    13: "length_buckets(ids.T.expand(5, 2), batch_tokens=9, seed=0), pick_device()",
    14: "ChunkedLoss.apply(x[0], x[0], ids[0] % 3, 0.1), orthogonalize(x)",
}


@pytest.fixture
def paste(monkeypatch):
    """Run some text as a module of its own, and return its names."""

    def run(text):
        module = types.ModuleType("pasted")
        monkeypatch.setitem(sys.modules, "pasted", module)
        module.ids, module.x = torch.tensor([[3, 4, 5, 6, 2]]), torch.randn(1, 5, 8)
        module.sizes = SIZES
        exec(text, vars(module))
        return vars(module)

    return run


def sections(numbers):
    return IMPORTS + "".join(SECTIONS[int(number) - 1] for number in numbers)


def needs(number):
    return re.search(r"\(needs (.*)\)", SECTIONS[number - 1])[1]


@pytest.mark.parametrize("number", range(1, len(SECTIONS) + 1))
def test_a_section_runs_when_pasted_with_the_sections_it_names(number, paste):
    numbers = [*map(int, re.findall(r"\d+", needs(number))), number]
    assert numbers == sorted(numbers)  # nothing is used before it is defined
    pasted = paste(sections(numbers) + EXAMPLES[number])
    used = {node.id for node in ast.walk(ast.parse(SECTIONS[number - 1])) if hasattr(node, "id")}
    assert used & set(vars(transformer)) <= set(pasted)


def test_a_plain_gpt_needs_neither_the_translator_nor_the_cache(paste):
    pasted = paste(sections([*re.findall(r"\d+", needs(12).split(";")[0]), 12]))
    assert not {"PlainTransformer", "plain_search", "KVCache", "Config"} & set(pasted)
    plain = pasted["DecoderOnlyTransformer"](pasted["PlainConfig"](**SIZES)).eval()
    model = transformer.DecoderOnlyTransformer(Config(**SIZES)).eval()
    model.load_state_dict(plain.state_dict())
    texts = []
    for generate, gpt in (pasted["generate"], plain), (transformer.generate, model):
        torch.manual_seed(0)
        texts.append(generate(gpt, [[3, 4], [5]], max_new_tokens=9, temperature=2, context=6))
    assert texts[0] == texts[1]


def test_part_one_never_mentions_what_came_after():
    part_one = TEXT[TEXT.index("# PART I.") : TEXT.index("# PART II.")]
    assert not re.findall(r"(?i)cache|rotary|rotate|swiglu|rmsnorm|kv_heads|beam|switch", part_one)
    assert "skip" not in TEXT.lower()


@pytest.mark.parametrize(
    "switch, old, new",
    [
        ("positions", '"rotary", "none"]', '"rotary", "none", "new"]'),
        ("attention", '"per-head", "batched"]', '"per-head", "batched", "new"]'),
        ("norm", '"layer", "rms"]', '"layer", "rms", "new"]'),
        ("feed_forward", '"relu", "swiglu"]', '"relu", "swiglu", "new"]'),
    ],
)
def test_a_new_value_of_a_switch_is_never_taken_for_an_old_one(switch, old, new, paste):
    pasted = paste(TEXT.replace(old, new))
    config = pasted["Config"](**SIZES, **{switch: "new"})
    with pytest.raises((ValueError, KeyError), match="new"):
        pasted["Transformer"](config)
    with pytest.raises(ValueError, match="new"):
        transformer.TokenEmbedding(9, 8, positions="new")


def test_the_worked_variant_takes_three_edits_and_is_cached_and_plotted_rightly(paste):
    page = (Path(__file__).parents[1] / "docs/experiments.md").read_text(encoding="utf-8")
    value, layer, case = re.findall(r"```python\n(.*?)```", page, re.DOTALL)
    text = re.sub(r"(?m)^    positions: Literal.*\n", value, TEXT)
    text = text.replace("def make_attention(config", f"{layer}def make_attention(config")
    last_case = '        case "batched", "rotary":\n'
    pasted = paste(text.replace(last_case, case + last_case))
    model = pasted["DecoderOnlyTransformer"](pasted["Config"](**SIZES, positions="alibi")).eval()
    ids, cache = pasted["ids"], pasted["KVCache"]()
    assert_close(torch.cat([model(part, cache) for part in ids.split(2, 1)], dim=1), model(ids))
    weights = model.blocks[0].self_attention.sublayer.weights(torch.zeros(1, 3, 8))[0, :, 0]
    assert_close(weights, (-torch.tensor([[2**-4], [2**-8]]) * torch.arange(3)).softmax(dim=-1))
    assert not model.embedding.sinusoids


@pytest.mark.parametrize("name", ["plain_search", "greedy_search", "beam_search", "generate"])
def test_writing_with_dropout_on_warns_the_caller(name):
    def write(mode, dropout):
        config = Config(**SIZES, dropout=dropout)
        with warnings.catch_warnings(record=True, action="always") as warned:
            if name == "generate":
                model = transformer.DecoderOnlyTransformer(config).train(mode)
                transformer.generate(model, [[3]], max_new_tokens=2)
            else:
                model = transformer.Transformer(config).train(mode)
                getattr(transformer, name)(model, torch.tensor([[3, 2]]))
        return warned

    (warning,) = write(True, 0.1)
    assert "model.eval()" in str(warning.message) and warning.filename == __file__
    assert write(False, 0.1) == write(True, 0.0) == []


@pytest.fixture(params=["single", "per-head", "batched", "multi-head", "grouped"])
def layer(request):
    torch.manual_seed(0)
    return {
        "single": SingleHeadAttention(8),
        "per-head": PerHeadAttention(8, 2),
        "batched": BatchedAttention(8, 2),
        "multi-head": MultiHeadAttention(8, 2),
        "grouped": MultiHeadAttention(8, 4, 2, rotary_base=100),
    }[request.param]


@pytest.mark.parametrize(
    "mask",
    [
        CAUSAL,
        CAUSAL.long(),
        torch.ones(2, 5, dtype=torch.bool),
        torch.ones(2, 5, 1, dtype=torch.bool),
        torch.ones(5, 1, dtype=torch.bool),
        torch.ones(2, 1, 1, 1, 5, dtype=torch.bool),
    ],
    ids=["floats", "integers", "[B, S]", "[B, S, 1]", "[S, 1]", "five dimensions"],
)
def test_a_mask_that_would_be_misread_is_refused_with_what_is_wanted(layer, mask):
    with pytest.raises(ValueError, match=r"a mask .* \[B, 1, M\]"):
        layer(torch.randn(2, 5, 8), mask=mask)


def test_every_shape_that_broadcasts_is_the_same_mask(layer):
    x = torch.randn(2, 5, 8)
    for mask in CAUSAL.bool(), torch.arange(5) < 3, torch.arange(5)[None] < 3:
        assert_close(layer(x, mask=mask), layer(x, mask=mask.expand(2, 5, 5)))


def test_batched_heads_also_take_torchs_additive_mask():
    layer, x = MultiHeadAttention(8, 2), torch.randn(2, 5, 8)
    additive = torch.zeros(5, 5).masked_fill(CAUSAL == 0, -math.inf)
    assert_close(layer(x, mask=additive), layer(x, mask=CAUSAL.bool()))


@pytest.mark.parametrize("kind", ["batched", "multi-head", "bias"])
def test_each_head_may_have_a_mask_or_bias_of_its_own(kind):
    ours = BatchedAttention(8, 2) if kind == "batched" else MultiHeadAttention(8, 2)
    theirs = torch.nn.MultiheadAttention(8, 2, bias=False, batch_first=True)
    theirs.in_proj_weight.data = torch.cat([ours.query.weight, ours.key.weight, ours.value.weight])
    theirs.out_proj = ours.output
    x, bias = torch.randn(3, 5, 8), torch.randn(3, 2, 5, 5)
    mask = bias if kind == "bias" else (bias > 0) | torch.eye(5, dtype=torch.bool)
    expected, _ = theirs(x, x, x, attn_mask=(bias if kind == "bias" else ~mask).flatten(0, 1))
    assert_close(ours(x, mask=mask), expected)


@pytest.mark.parametrize("simple", [SingleHeadAttention(8), PerHeadAttention(8, 2)])
def test_the_simple_heads_refuse_a_mask_for_each_head(simple):
    with pytest.raises(ValueError, match="a mask is"):
        simple(torch.randn(2, 5, 8), mask=torch.ones(2, 2, 5, 5, dtype=torch.bool))


def test_one_key_is_not_a_sideways_mask(layer):
    x, memory = torch.randn(2, 5, 8), torch.randn(2, 1, 8)
    assert_close(layer(x, memory, mask=torch.ones(2, 5, 1, dtype=torch.bool)), layer(x, memory))


def test_a_sentence_needs_no_batch_dimension(layer):
    x, memory = torch.randn(5, 8), torch.randn(3, 8)
    assert_close(layer(x), layer(x[None])[0])
    assert_close(layer(x, memory), layer(x[None], memory[None])[0])
    expected = layer(x[None], mask=CAUSAL.bool())[0]
    for mask in CAUSAL.bool(), CAUSAL.bool()[None]:
        assert_close(layer(x, mask=mask).squeeze(0), expected)
    if isinstance(layer, MultiHeadAttention):
        cache = KVCache()
        assert_close(torch.cat([layer(token, cache=cache) for token in x.split(1)]), expected)
        assert_close(layer(x, memory, cache=cache), layer(x, memory))


def test_the_multi_head_class_works_when_copied_alone():
    pasted = {"torch": torch, "nn": torch.nn, "F": torch.nn.functional, "Tensor": torch.Tensor}
    exec(inspect.getsource(MultiHeadAttention), pasted)
    layer, x = pasted["MultiHeadAttention"](8, 2), torch.randn(2, 5, 8)
    assert layer(x, mask=CAUSAL.bool()).shape == x.shape
    assert_close(layer.weights(x, mask=CAUSAL.bool()) > 0, CAUSAL.bool().expand(2, 2, 5, 5))


@pytest.mark.parametrize("search", ["uncached_search", "greedy_search", "beam_search"])
@pytest.mark.parametrize("special", [(1, 0, 2), (9, 10, 11), (11, 5, 0)])
def test_another_tokenizers_ids_give_the_same_translations(search, special, monkeypatch):
    torch.manual_seed(1)
    shape = dict(vocab_size=12, d_model=16, d_ff=16, encoder_layers=1, decoder_layers=1)
    model, search = transformer.Transformer(Config(**shape)).eval(), getattr(transformer, search)
    for parameter in model.decoder.parameters():
        torch.nn.init.normal_(parameter, std=0.7)
    model.embedding.table.data[2] = 0  # EOS is never the favourite, so some rows reach their limit
    source = torch.tensor([[5, 6, 7, 2], [8, 2, 0, 0]])
    expected = search(model, source)

    new_id = torch.tensor([*special, *(n for n in range(12) if n not in special)])
    model.embedding.table.data = model.embedding.table.data[new_id.argsort()]
    for name, value in zip(["PAD", "BOS", "EOS"], special, strict=True):
        monkeypatch.setattr(transformer, name, value)
    assert search(model, new_id[source]) == [new_id[row].tolist() for row in expected]
    monkeypatch.setattr(transformer, "EOS", transformer.PAD)
    with pytest.raises(ValueError, match="an id of its own"):
        search(model, source)
