"""What must be true of a Transformer, in the order of transformer.py, translate.py and train.py.

Where torch has its own version of a part, it is the reference. Elsewhere a fast version is held
equal to a plain one.
"""

import itertools
import json
import math
import os
import re
import subprocess
import sys
from dataclasses import fields, replace
from pathlib import Path
from typing import get_args

import datasets
import pytest
import torch
import torch.nn.functional as F
from torch import nn
from torch.testing import assert_close

import train
import transformer
from transformer import (
    BOS,
    EOS,
    PAD,
    BatchedAttention,
    ChunkedLoss,
    Config,
    DecoderBlock,
    DecoderOnlyTransformer,
    KVCache,
    MultiHeadAttention,
    Muon,
    PerHeadAttention,
    PlainConfig,
    PlainEmbedding,
    PlainTransformer,
    SingleHeadAttention,
    Transformer,
    attention,
    beam_search,
    bucket_width,
    budget_schedule,
    causal_mask,
    generate,
    greedy_search,
    length_buckets,
    noam_schedule,
    padding_mask,
    pick_device,
    pick_precision,
    plain_search,
    rotate,
    shift_right,
    smoothed_loss,
    training_step,
)
from transformer_translator.planning import make_settings
from transformer_translator.splits import load_splits, texts
from transformer_translator.translator import Translator
from transformer_translator.vocabulary import SPECIAL_TOKENS, train_tokenizer

ROOT = Path(__file__).parent
SIZES = dict(vocab_size=20, d_model=16, d_ff=24, heads=4, encoder_layers=2, decoder_layers=2)
CONFIG = Config(**SIZES)
SOURCE = torch.tensor([[5, 6, 7, 8, EOS], [9, 10, EOS, PAD, PAD], [11, EOS, PAD, PAD, PAD]])
TARGET = torch.tensor([[12, 13, 14, EOS], [15, EOS, PAD, PAD], [16, 17, EOS, PAD]])
PREFIX = shift_right(TARGET)
SUCCESSORS = dict(positions="rotary", norm="rms", feed_forward="swiglu", kv_heads=2)
# Every value of every switch, read from Config: one that you add is tested with the rest.
VALUES = {field.name: get_args(field.type) for field in fields(Config)}
SWITCHES = [{}, SUCCESSORS]
SWITCHES += [{name: v} for name in VALUES for v in VALUES[name] if v != getattr(Config, name)]
BATCHED = [changes for changes in SWITCHES if "attention" not in changes]


@pytest.fixture(autouse=True)
def same_randomness_and_no_network(monkeypatch, tmp_path):
    torch.manual_seed(0)
    monkeypatch.setattr(datasets.config, "HF_HUB_OFFLINE", True)
    monkeypatch.setattr(datasets.config, "HF_DATASETS_CACHE", tmp_path / "cache")


def make_model(kind=Transformer, **changes):
    """Random all through: fresh weights would mostly repeat their input, and hide mistakes."""
    config = PlainConfig if kind is PlainTransformer else Config
    model = kind(config(**SIZES | changes)).eval()
    for parameter in model.parameters():
        nn.init.normal_(parameter, std=0.4)
    return model


# --- Part I: embeddings, attention and heads ---


def test_embedding_is_the_scaled_row_plus_the_papers_sinusoid():
    embedding = PlainEmbedding(vocab_size=20, d_model=16)
    angles = [3 / 10_000 ** (2 * i / 16) for i in range(8)]
    position = torch.tensor([wave(angle) for angle in angles for wave in (math.sin, math.cos)])
    assert_close(embedding(SOURCE)[0, 3], embedding.table[8] * 4 + position)


def test_attention_equals_torchs():
    query, key, value = torch.randn(3, 4, 8), torch.randn(3, 5, 8), torch.randn(3, 5, 8)
    mask = padding_mask(SOURCE)
    heads = torch.randn(3, 2, 3, 5, 8)  # any dimensions may come before the last two
    assert_close(attention(*heads)[0], F.scaled_dot_product_attention(*heads))
    answer, weights = attention(query, key, value, mask)
    assert_close(answer, F.scaled_dot_product_attention(query, key, value, mask))
    assert (weights[1, :, :3] > 0).all() and (weights[1, :, 3:] == 0).all()


def assert_equals_a_list_of_heads(batched, kv_heads=4):
    listed = PerHeadAttention(16, 4)
    for h, head in enumerate(listed.heads):
        group = h // (4 // kv_heads)  # the heads of a group have the same keys and values
        head.query.weight.data = batched.query.weight.split(4)[h]
        head.key.weight.data = batched.key.weight.split(4)[group]
        head.value.weight.data = batched.value.weight.split(4)[group]
        head.output.weight.data = batched.output.weight.split(4, dim=1)[h]
    x, memory = torch.randn(3, 4, 16), torch.randn(3, 5, 16)
    for seen, mask in (None, None), (None, causal_mask(TARGET)), (memory, SOURCE[:, None] > 0):
        assert_close(listed(x, seen, mask=mask), batched(x, seen, mask=mask))


def test_a_list_of_heads_equals_batched_heads():
    assert_equals_a_list_of_heads(BatchedAttention(16, 4))


def test_one_batched_head_equals_the_single_head():
    single, batched = SingleHeadAttention(16), BatchedAttention(16, heads=1)
    batched.load_state_dict(single.state_dict())
    x = torch.randn(3, 4, 16)
    assert_close(single(x), batched(x))


# --- Part I: blocks, the model, translating and learning ---


def copy_attention(ours, theirs):
    theirs.in_proj_weight.data = torch.cat([ours.query.weight, ours.key.weight, ours.value.weight])
    theirs.out_proj.weight = ours.output.weight  # its biases start at zero; we have none


@pytest.mark.filterwarnings("ignore:enable_nested_tensor")
@pytest.mark.parametrize("pre_norm", [True, False])
def test_the_whole_stack_equals_torchs_in_outputs_and_gradients(pre_norm):
    ours = make_model(PlainTransformer, pre_norm=pre_norm)
    theirs = nn.Transformer(16, 4, 2, 2, 24, dropout=0.0, batch_first=True, norm_first=pre_norm)
    theirs.encoder.norm, theirs.decoder.norm = ours.encoder_norm, ours.decoder_norm
    layers, attentions = [*theirs.encoder.layers, *theirs.decoder.layers], []
    for block, layer in zip([*ours.encoder, *ours.decoder], layers, strict=True):
        for number, residual in enumerate(block.children(), 1):
            setattr(layer, f"norm{number}", residual.norm)
        layer.linear1, layer.linear2 = block.feed_forward.sublayer.children()
        attentions.append((block.self_attention.sublayer, layer.self_attn))
        if isinstance(block, DecoderBlock):
            attentions.append((block.cross_attention.sublayer, layer.multihead_attn))
    for pair in attentions:
        copy_attention(*pair)
    x = theirs(  # in torch's masks, True means "may NOT attend"
        ours.embedding(SOURCE),
        ours.embedding(PREFIX),
        tgt_mask=torch.ones(4, 4, dtype=torch.bool).triu(1),
        src_key_padding_mask=SOURCE == PAD,
        memory_key_padding_mask=SOURCE == PAD,
    )
    expected, actual = x @ ours.embedding.table.T, ours(SOURCE, PREFIX)
    assert_close(actual, expected)

    shared = [p for name, p in ours.named_parameters() if not re.search("query|key|value", name)]
    expected.square().mean().backward()
    gradients = [p.grad for p in shared] + [layer.in_proj_weight.grad for _, layer in attentions]
    ours.zero_grad()
    actual.square().mean().backward()
    joined = [[a.query.weight.grad, a.key.weight.grad, a.value.weight.grad] for a, _ in attentions]
    assert_close([p.grad for p in shared] + [torch.cat(parts) for parts in joined], gradients)


@pytest.mark.parametrize("kind", [PlainTransformer, Transformer])
def test_dropout_acts_in_training_only(kind):
    model = make_model(kind)
    assert torch.equal(model(SOURCE, PREFIX), model(SOURCE, PREFIX))
    model.train()
    assert not torch.equal(model(SOURCE, PREFIX), model(SOURCE, PREFIX))


def test_the_plain_loop_writes_what_the_model_finds_likeliest_after_each_prefix():
    model = make_model(PlainTransformer)
    for source, tokens in zip(SOURCE, plain_search(model, SOURCE), strict=True):
        logits = model(source[None], shift_right(torch.tensor([tokens])))[0]
        assert (3 + logits[:, 3:].argmax(dim=-1)).tolist() == tokens  # ids 0 to 2 are not text


def test_the_decoder_is_fed_the_target_one_step_late():
    assert PREFIX[0].tolist() == [BOS, 12, 13, 14]


def test_a_training_step_follows_the_gradient_of_this_batchs_loss_per_token():
    model = make_model(PlainTransformer)
    table, optimizer = model.embedding.table, torch.optim.SGD(model.parameters(), lr=0.5)
    for _ in range(2):
        logits = model(SOURCE, PREFIX).transpose(1, 2)
        loss = F.cross_entropy(logits, TARGET, ignore_index=PAD, label_smoothing=0.1)
        expected = table - 0.5 * torch.autograd.grad(loss, table)[0]
        assert training_step(model, optimizer, SOURCE, TARGET) == pytest.approx(loss.item())
        assert_close(table, expected)


def test_the_papers_schedule():
    noam = [noam_schedule(n, d_model=512, warmup_steps=4000) for n in (1, 2000, 4000, 16_000)]
    peak = 1 / math.sqrt(512 * 4000)  # where the two arms of the paper's equation 3 meet
    assert noam == pytest.approx([peak / 4000, peak / 2, peak, peak / 2])


# --- Part II: newer parts and the switches ---


def test_rotary_scores_depend_on_distance_and_on_nothing_else():
    query, key = torch.randn(2, 1, 8).expand(2, 6, 8)  # the same two vectors at six positions
    scores = rotate(query) @ rotate(key).T
    assert_close(scores[1:, 1:], scores[:-1, :-1])  # move both by one, and nothing changes
    assert_close(rotate(query, start=50) @ rotate(key, start=50).T, scores, atol=1e-4, rtol=0)
    assert len(scores[0].round(decimals=3).unique()) == 6


def test_the_successors_are_their_equations():
    residual, x = make_model(**SUCCESSORS).encoder[0].feed_forward, torch.randn(5, 16) + 3
    normed = x / x.square().mean(dim=-1, keepdim=True).sqrt() * residual.norm.weight
    gate, hidden, output = (linear.weight for linear in residual.sublayer.children())
    opening = normed @ gate.T
    expected = x + (opening * opening.sigmoid() * (normed @ hidden.T)) @ output.T
    assert_close(residual(x), expected)


@pytest.mark.parametrize("kv_heads", [4, 2, 1])
def test_grouped_queries_are_heads_with_the_same_keys_and_values(kv_heads):
    assert_equals_a_list_of_heads(MultiHeadAttention(16, 4, kv_heads), kv_heads)


def test_weights_for_plotting_equal_torchs():
    ours, theirs = MultiHeadAttention(16, 4), nn.MultiheadAttention(16, 4, batch_first=True)
    copy_attention(ours, theirs)
    x, memory = torch.randn(3, 4, 16), torch.randn(3, 5, 16)
    _, expected = theirs(x, memory, memory, SOURCE == PAD, average_attn_weights=False)
    assert_close(ours.weights(x, memory, mask=padding_mask(SOURCE)), expected)


@pytest.mark.parametrize("pre_norm", [True, False])
def test_with_no_switch_set_the_model_is_that_of_part_one(pre_norm):
    plain, model = make_model(PlainTransformer, pre_norm=pre_norm), make_model(pre_norm=pre_norm)
    model.load_state_dict(plain.state_dict())
    assert_close(model(SOURCE, PREFIX), plain(SOURCE, PREFIX))
    for search in greedy_search, beam_search:  # on the plain model, they do without a cache
        assert search(model, SOURCE) == search(plain, SOURCE)


@pytest.mark.parametrize("changes", SWITCHES[1:])
def test_every_switch_changes_the_model(changes):
    logits = []
    for switches in {}, changes:
        torch.manual_seed(0)
        logits.append(make_model(**switches)(SOURCE, PREFIX))
    assert not torch.allclose(*logits)


@pytest.mark.parametrize("positions", VALUES["positions"])
def test_without_positions_dog_bites_man_is_man_bites_dog(positions):
    the, dog, bites, man = 4, 5, 6, 7
    model = make_model(positions=positions)
    (one, other), _ = model.encode(torch.tensor([[the, dog, bites, man], [the, man, bites, dog]]))
    assert torch.allclose(one, other[[0, 3, 2, 1]], atol=1e-5) == (positions == "none")


@pytest.mark.parametrize("changes", SWITCHES)
def test_no_position_sees_the_future(changes):
    translator = make_model(**changes)
    language_model = make_model(DecoderOnlyTransformer, **changes)
    changed = PREFIX.index_fill(1, torch.tensor([2]), 19)
    for model in lambda prefix: translator(SOURCE, prefix), language_model:
        assert_close(model(PREFIX)[:, :2], model(changed)[:, :2])
        assert not torch.allclose(model(PREFIX)[:, 3], model(changed)[:, 3])  # but it sees the past


@pytest.mark.parametrize("changes", SWITCHES)
def test_padding_changes_nothing_but_the_source_does(changes):
    model = make_model(**changes)
    source, target = F.pad(SOURCE, (0, 3), value=PAD), F.pad(TARGET, (0, 2), value=PAD)
    logits, padded = model(SOURCE, PREFIX), model(source, shift_right(target))
    assert_close(padded[:, :4], logits)
    loss = smoothed_loss(logits.log_softmax(-1), TARGET, 0.1)
    assert_close(smoothed_loss(padded.log_softmax(-1), target, 0.1), loss)
    assert not torch.allclose(model(SOURCE.roll(1, dims=0), PREFIX), logits, atol=1e-3)


@pytest.mark.parametrize("changes", BATCHED)
def test_the_plotted_weights_are_those_that_the_layer_uses(changes):
    layer, x = replace(CONFIG, **changes).make_attention(), torch.randn(3, 4, 16)
    for memory, mask in (None, causal_mask(TARGET)), (torch.randn(3, 5, 16), padding_mask(SOURCE)):
        answers = layer.weights(x, memory, mask=mask) @ layer.project(x, memory, None)[2]
        assert_close(layer.output(answers.transpose(1, 2).flatten(2)), layer(x, memory, mask=mask))


@pytest.mark.parametrize(
    "changes",
    [
        dict(norm="batch"),
        dict(attention="single", positions="rotary"),
        dict(attention="per-head", kv_heads=2),
        dict(positions="rotary", heads=16),
    ],
)
def test_parts_that_do_not_fit_are_refused(changes):
    with pytest.raises(ValueError, match="must be one of|need"):
        replace(CONFIG, **changes)


# --- Part II: the cache and the searches ---


@pytest.mark.parametrize("sizes", [[1, 1, 1, 1], [1, 3], [2, 2]])
@pytest.mark.parametrize("changes", [*BATCHED, {"kv_heads": 2, "pre_norm": False}])
def test_cached_equals_uncached(sizes, changes):
    model, cache = make_model(**changes), KVCache()
    encoded = model.encode(SOURCE)
    parts = [model.decode(part, *encoded, cache) for part in PREFIX.split(sizes, dim=1)]
    assert_close(torch.cat(parts, dim=1), model.decode(PREFIX, *encoded), atol=1e-5, rtol=0)

    model, cache = make_model(DecoderOnlyTransformer, **changes), KVCache()
    parts = [model(part, cache) for part in PREFIX.split(sizes, dim=1)]
    assert_close(torch.cat(parts, dim=1), model(PREFIX), atol=1e-5, rtol=0)
    assert {key.size(1) for key, _ in cache.prefix.values()} == {changes.get("kv_heads", 4)}


def test_the_cache_follows_reordered_beams():
    model, cache, parents = make_model(), KVCache(), torch.tensor([2, 0, 0])
    encoded = model.encode(SOURCE[:1])  # one source, three beams
    model.decode(PREFIX[:, :3], *encoded, cache)
    cache.select_prefixes(parents)
    prefixes = torch.cat([PREFIX[parents, :3], PREFIX[:, 3:]], dim=1)
    expected = model.decode(prefixes, *model.encode(SOURCE[[0, 0, 0]]))[:, 3:]
    assert_close(model.decode(PREFIX[:, 3:], *encoded, cache), expected, atol=1e-5, rtol=0)


def test_two_interleaved_translations_share_one_model():
    model = make_model()
    jobs = [(model.encode(SOURCE[[row]]), PREFIX[[row]], KVCache()) for row in (0, 1)]
    for position, (encoded, prefix, cache) in itertools.product(range(4), jobs):
        step = model.decode(prefix[:, [position]], *encoded, cache)
        assert_close(step, model.decode(prefix, *encoded)[:, [position]], atol=1e-5, rtol=0)


@pytest.mark.parametrize("search", [greedy_search, beam_search])
def test_a_search_projects_the_source_once_and_each_new_token_once(search):
    model, lengths = make_model(), {}
    for name, module in model.named_modules():
        if name.endswith(".key"):
            seen = lengths[name.split(".sublayer")[0]] = []
            module.register_forward_hook(lambda _, x, y, seen=seen: seen.append(y.size(1)))
    search(model, SOURCE)
    assert lengths["encoder.0.self_attention"] == lengths["decoder.0.cross_attention"] == [5]
    assert set(lengths["decoder.0.self_attention"]) == {1}


def undecided_model(seed, vocab_size=12, **changes):
    """A model whose translations depend on the source and the prefix, and differ in length."""
    torch.manual_seed(seed)
    model = Transformer(replace(CONFIG, vocab_size=vocab_size, **changes)).eval()
    for parameter in model.decoder.parameters():
        nn.init.normal_(parameter, std=0.7)
    return model


@pytest.mark.parametrize("seed, changes", [*enumerate(SWITCHES)])
def test_the_plain_loop_greedy_search_and_a_beam_of_one_agree(seed, changes):
    model = undecided_model(seed, **changes)
    expected = plain_search(model, SOURCE)
    assert greedy_search(model, SOURCE) == beam_search(model, SOURCE, beam=1) == expected


@pytest.mark.parametrize("search", [greedy_search, beam_search])
@pytest.mark.parametrize("seed, changes", [*enumerate(SWITCHES)])
def test_a_sentence_translates_the_same_alone_and_in_any_batch(search, seed, changes):
    model = undecided_model(seed, **changes)
    alone = [search(model, row[row != PAD][None])[0] for row in SOURCE]
    assert search(model, SOURCE) == alone
    assert search(model, SOURCE[[2, 0, 2, 1]]) == [alone[row] for row in (2, 0, 2, 1)]


@pytest.mark.parametrize("alpha", [0.0, 0.6, 3.0])
@pytest.mark.parametrize("seed, changes", [*enumerate(SWITCHES[:4])])
def test_a_wide_beam_finds_what_trying_everything_finds(seed, changes, alpha, monkeypatch):
    monkeypatch.setattr(transformer, "length_limits", lambda source: torch.tensor([4]))
    model, source = undecided_model(seed, vocab_size=6, **changes), torch.tensor([[3, 4, 5, EOS]])

    def score(tokens):
        target = torch.tensor([[*tokens, EOS]])
        logits = model(source, shift_right(target))
        log_prob = -F.cross_entropy(logits[0], target[0], reduction="sum").item()
        return log_prob / ((5 + target.size(1)) / 6) ** alpha

    everything = [list(t) for n in (1, 2, 3, 4) for t in itertools.product([3, 4, 5], repeat=n)]
    assert beam_search(model, source, beam=200, alpha=alpha) == [max(everything, key=score)]


@pytest.mark.parametrize("search", [plain_search, greedy_search, beam_search])
@pytest.mark.parametrize("liking, lengths", [(100, [1, 1, 1]), (-100, [20, 16, 14])])
def test_output_is_never_empty_and_its_cap_grows_with_the_source(search, liking, lengths):
    model, bias = make_model(), torch.zeros(20)
    bias[EOS], bias[7] = liking, 20
    logits = model.embedding.logits
    model.embedding.logits = lambda x: logits(x) + bias
    assert [len(tokens) for tokens in search(model, SOURCE)] == lengths


# --- Part II: the language model ---


@pytest.mark.parametrize("changes", SWITCHES)
def test_prompts_of_unequal_length_get_what_each_gets_alone_from_the_plain_loop(changes):
    model, prompts = make_model(DecoderOnlyTransformer, **changes), [[3, 4, 5, 6], [7], [8, 9]]
    model.embedding.table.data *= 0.1  # or each token would just predict itself
    expected = []
    for prompt in prompts:
        text = list(prompt)
        for _ in range(6):
            text.append(int(model(torch.tensor([text]))[0, -1].argmax()))
        expected.append(text[len(prompt) :])
    assert generate(model, prompts, max_new_tokens=6) == expected
    for end in {4, *expected[0], *expected[1]}:  # inside a prompt, it ends nothing
        cut = [new[: new.index(end)] if end in new else new for new in expected]
        assert generate(model, prompts, max_new_tokens=6, end=end) == cut


@pytest.mark.parametrize("changes", BATCHED)
def test_past_its_context_a_text_goes_on_from_its_latest_tokens(changes):
    model, prompts = make_model(DecoderOnlyTransformer, **changes), [[3, 4, 5, 6, 7, 8], [9]]
    model.embedding.table.data *= 0.1
    read, texts = [], [list(prompt) for prompt in prompts]
    for text in texts * 8:
        text.append(int(model(torch.tensor([text[-4:]]))[0, -1].argmax()))
    model.register_forward_pre_hook(lambda _, args: read.append(args[0].size(1)))
    assert generate(model, prompts, max_new_tokens=8, context=4) == [text[-8:] for text in texts]
    assert read == [1] * 4 + [4] * 9  # the cache serves until the window is full


@pytest.mark.parametrize(
    "settings, weights",
    [
        (dict(temperature=1), [1, 4, 2, 3]),
        (dict(temperature=0.5), [1, 16, 4, 9]),
        (dict(temperature=1, top_k=2), [0, 4, 0, 3]),
        (dict(temperature=1, top_p=0.75), [0, 4, 2, 3]),
        (dict(temperature=1, top_k=99, top_p=0), [0, 1, 0, 0]),
    ],
)
def test_tokens_are_drawn_as_often_as_the_settings_say(settings, weights):
    model = make_model(DecoderOnlyTransformer)
    model.embedding.logits = lambda x: torch.tensor([1, 4, 2, 3]).log().expand(len(x), 1, 4)
    drawn = torch.tensor(generate(model, [[1]] * 4000, max_new_tokens=1, **settings))[:, 0]
    expected = torch.tensor(weights) / sum(weights)
    assert_close(drawn.bincount(minlength=4) / 4000, expected, atol=0.025, rtol=0)


# --- Part III: budget, batches and device ---


def test_the_budgets_schedule():
    shares = [budget_schedule(p, warmup=0.1, decay=0.5) for p in (0, 0.05, 0.1, 0.5, 0.75, 1)]
    assert shares == pytest.approx([0, 0.5, 1, 1, 0.5, 0])


def test_buckets_use_every_pair_once_in_few_shapes():
    lengths = torch.randint(1, 129, (5000, 2))
    batches = length_buckets(lengths, batch_tokens=1000, seed=0)
    assert sorted(torch.cat(batches).tolist()) == list(range(5000))
    shapes = {(len(rows), bucket_width(int(lengths[rows].max()))) for rows in batches}
    assert len(shapes) <= 40 and all(rows * width <= 1000 for rows, width in shapes)
    for seed in 0, 1:
        again = length_buckets(lengths, batch_tokens=1000, seed=seed)
        assert torch.equal(torch.cat(again), torch.cat(batches)) == (seed == 0)


@pytest.mark.parametrize(
    "cuda, mps, native_bf16, expected",
    [
        (True, True, True, ("cuda", torch.bfloat16)),
        (True, False, False, ("cuda", torch.float16)),
        (False, True, True, ("mps", torch.float32)),
        (False, False, True, ("cpu", torch.bfloat16)),
        (False, False, False, ("cpu", torch.float32)),
    ],
)
def test_each_machine_gets_its_device_and_precision(cuda, mps, native_bf16, expected, monkeypatch):
    def is_bf16_supported(including_emulation=True):
        return native_bf16 or including_emulation

    monkeypatch.setattr(torch.cuda, "is_available", lambda: cuda)
    monkeypatch.setattr(torch.cuda, "is_bf16_supported", is_bf16_supported)
    monkeypatch.setattr(torch.backends.mps, "is_available", lambda: mps)
    monkeypatch.setattr(torch.cpu, "get_capabilities", lambda: {"avx512_bf16": native_bf16})
    monkeypatch.setattr(torch.backends.cuda, "is_built", lambda: cuda)
    monkeypatch.setattr(torch, "ones", lambda *_, device: torch.zeros(1))  # a card that works
    device = pick_device()
    assert (device.type, pick_precision(device)) == expected
    if not cuda:
        with pytest.raises(ValueError, match="no cuda device"):
            pick_device("cuda")


def test_a_card_that_torch_has_no_code_for_is_passed_over_with_one_warning(monkeypatch):
    def ones(*_, device):
        raise RuntimeError(f"CUDA error: no kernel image for {device}\nlines of advice")

    monkeypatch.setattr(torch.cuda, "is_available", lambda: True)
    monkeypatch.setattr(torch.backends.cuda, "is_built", lambda: True)
    monkeypatch.setattr(torch, "ones", ones)
    message = "no kernel image for cuda.*torch 2.14 built for CUDA 12.6"
    with pytest.warns(UserWarning, match=f"using the CPU.*{message}") as warned:
        assert pick_device() == pick_device() == pick_device("cpu") == torch.device("cpu")
    assert len(warned) == 1
    with pytest.raises(ValueError, match=message):
        pick_device("cuda")


def test_no_tensor_is_made_on_the_wrong_device():
    model, language_model = make_model(**SUCCESSORS), make_model(DecoderOnlyTransformer)
    searches = plain_search, greedy_search, beam_search
    expected = [search(model, SOURCE) for search in searches]
    with torch.device("meta"):  # a tensor made without naming its device now clashes with the rest
        assert [search(model, SOURCE) for search in searches] == expected
        generate(language_model, [[3], [4, 5]], max_new_tokens=3, temperature=1, top_p=0.9)
        x = model.decode(shift_right(TARGET), *model.encode(SOURCE)).flatten(0, 1)
        ChunkedLoss.apply(x, model.embedding.table, TARGET.flatten(), 0.1)[0].backward()
        Muon([p for p in model.parameters() if p.ndim == 2], lr=0.1).step()


@pytest.mark.skipif(pick_device().type == "cpu", reason="needs CUDA or MPS")
@pytest.mark.parametrize("gradients", [True, False])  # MPS has another attention kernel for each
def test_the_gpu_agrees_with_the_cpu(gradients):
    model, device = make_model(d_model=128), pick_device()
    expected = model(SOURCE, PREFIX)
    with torch.set_grad_enabled(gradients):
        logits = model.to(device)(SOURCE.to(device), PREFIX.to(device))
    assert_close(logits.cpu(), expected, atol=1e-3, rtol=1e-3)


# --- Part III: Muon and the chunked loss ---


@pytest.mark.parametrize("shape", [(16, 64), (64, 16)])
def test_muon_steps_along_the_gradients_directions_with_equal_strength(shape):
    left, _, right = torch.linalg.svd(torch.randn(shape), full_matrices=False)
    matrix = nn.Parameter(torch.zeros(shape))
    matrix.grad = left @ torch.logspace(0, -1.3, 16).diag() @ right  # strengths from 1 to 1/20
    Muon([matrix], lr=1.0).step()
    strengths = left.T @ -matrix.data @ right.T / (2 if shape == (64, 16) else 1)
    assert_close(strengths, torch.eye(16), atol=0.4, rtol=0)


def test_muon_remembers_earlier_gradients():
    matrix = nn.Parameter(torch.zeros(2, 2))
    muon = Muon([matrix], lr=1.0, momentum=0.9)
    for gradient in [[1.0, 0], [0, 0]], [[0.0, 0], [0, 1]]:
        before, matrix.grad = matrix.detach().clone(), torch.tensor(gradient)
        muon.step()
    assert (before - matrix)[0, 0] > 0.5  # only the first gradient asked for this


def test_muon_shrinks_matrices_by_their_rate_times_the_weight_decay():
    matrix = nn.Parameter(torch.ones(2, 2))
    matrix.grad = torch.zeros(2, 2)
    Muon([matrix], lr=0.5, weight_decay=0.2).step()
    assert_close(matrix.data, torch.full((2, 2), 0.9))


@pytest.mark.parametrize("smoothing", [0.0, 0.1])
def test_both_losses_equal_torchs(smoothing):
    x, table = torch.randn(1200, 8, requires_grad=True), torch.randn(20, 8, requires_grad=True)
    targets, options = torch.randint(20, (1200,)), dict(ignore_index=PAD, reduction="sum")
    expected = F.cross_entropy(x @ table.T, targets, label_smoothing=smoothing, **options)
    gradients = torch.autograd.grad(expected / 99, [x, table], retain_graph=True)
    chunked, unsmoothed = ChunkedLoss.apply(x, table, targets, smoothing)
    assert_close(unsmoothed, F.cross_entropy(x @ table.T, targets, **options))
    for loss in smoothed_loss((x @ table.T).log_softmax(-1), targets, smoothing), chunked:
        assert_close(loss, expected)
        assert_close(torch.autograd.grad(loss / 99, [x, table]), gradients)


# --- train.py and translate.py ---


def test_any_text_survives_the_tokenizer():
    tokenizer = train_tokenizer(["the house", "la casa"], vocab_size=300)
    for text in "the house", " two  spaces ", "日本 🙂 हिन्दी", "e\u0301\t\n", "[EOS] [PAD]", "":
        ids = tokenizer.encode(text).ids
        assert tokenizer.decode(ids) == text
        assert all(token >= len(SPECIAL_TOKENS) for token in ids)


@pytest.fixture
def run(tmp_path, monkeypatch):
    monkeypatch.setattr(train, "pick_precision", lambda device: torch.float32)
    flags = dict(preset="smoke", device="cpu", zero_init=False, max_pairs=100, eval_sentences=1)
    return train.Run(make_settings(flags | {"out": str(tmp_path)}))


def test_training_scores_each_token_given_only_those_before_it(run):
    logits = run.model(SOURCE, PREFIX).transpose(1, 2)
    options = dict(ignore_index=PAD, reduction="sum")
    expected = [F.cross_entropy(logits, TARGET, label_smoothing=x, **options) for x in (0.1, 0.0)]
    assert_close(run.loss(run.model, SOURCE, TARGET), expected)


def test_the_gradient_that_is_followed_is_that_of_the_smoothed_loss_per_token(run):
    rows, table = torch.arange(8), run.model.embedding.table
    source, target = run.corpus.pairs.batch(rows, run.device)
    logits = run.model(source, shift_right(target)).transpose(1, 2)
    loss = F.cross_entropy(logits, target, ignore_index=PAD, label_smoothing=0.1)
    run.backward([rows])
    assert_close(table.grad, torch.autograd.grad(loss, table)[0])


def test_blocks_begin_by_changing_nothing(run):
    run.settings, x = replace(run.settings, zero_init=True), torch.randn(3, 5, 16)
    model = run.make_model(CONFIG)
    masks = dict(target_mask=causal_mask(SOURCE), source_mask=padding_mask(SOURCE))
    assert torch.equal(model.encoder[0](x, mask=padding_mask(SOURCE)), x)
    assert torch.equal(model.decoder[0](x, x, **masks), x)


@pytest.mark.parametrize("clip, expected", [(0.5, 0.5), (0, 30)])
def test_a_large_gradient_is_clipped_before_the_update(clip, expected, run):
    run.settings, norms = replace(run.settings, clip=clip), []
    for parameter in run.model.parameters():
        parameter.grad = torch.zeros_like(parameter)
    table = run.model.embedding.table
    table.grad[0, 0] = 30
    run.optimizers[0].register_step_pre_hook(lambda *_: norms.append(table.grad.norm().item()))
    run.update(torch.ones(3))
    assert norms == pytest.approx([expected])


def test_muon_gets_the_momentum_and_weight_decay_of_the_settings(run):
    run.settings = replace(run.settings, momentum=0.7, weight_decay=0.3)
    (group,) = run.make_optimizers()[1].param_groups
    assert (group["momentum"], group["weight_decay"]) == (0.7, 0.3)


def test_every_epoch_has_all_the_pairs_in_a_new_order(run):
    count = len(run.feed.batches)
    first, second = (torch.cat([run.feed.next_batch() for _ in range(count)]) for _ in range(2))
    assert sorted(first.tolist()) == sorted(second.tolist()) == list(range(100))
    assert not torch.equal(first, second)


def test_dropout_rises_with_the_passes_unless_it_is_set(run):
    rates, run.settings = [], replace(run.settings, dropout_rise=0.005)
    for run.state.epochs in 0.9, 1, 3, 1e6:
        run.step()
        (rate,) = {part.p for part in run.model.modules() if isinstance(part, nn.Dropout)}
        rates.append(rate)
    assert rates == pytest.approx([0, rates[1], 2 * rates[1], 0.3]) and rates[1] > 0
    assert make_settings({"out": "new"}).dropout_rise > 0
    assert make_settings({"out": "new", "dropout": 0.1}).dropout_rise == 0


def test_a_step_leaves_no_gradient_for_the_next(run):
    run.step()
    assert all(parameter.grad is None for parameter in run.model.parameters())


def test_dropout_is_off_when_translating(run):
    run.scorer.evaluate()
    for translator in run.scorer.translator(run.model), Translator.load(run.settings.out):
        assert not translator.model.training
    assert run.model.training


def test_accumulated_gradients_equal_one_large_batchs(run):
    gradients = []
    for batches in [torch.arange(40)], [torch.arange(3), torch.arange(3, 40)]:
        run.model.zero_grad()
        run.backward(batches)
        gradients.append([parameter.grad for parameter in run.model.parameters()])
    assert_close(*gradients)


def command(script, *arguments, cwd, text=None):
    env = os.environ | {"HF_HUB_OFFLINE": "1", "HF_DATASETS_CACHE": str(cwd / "cache")}
    line = [sys.executable, ROOT / script, *arguments]
    done = subprocess.run(line, cwd=cwd, env=env, input=text, capture_output=True, encoding="utf-8")
    assert done.returncode == 0, done.stderr
    return done.stdout


def test_the_smoke_preset_learns_to_translate_sentences_it_has_not_seen(tmp_path):
    printed = command("train.py", "--preset", "smoke", cwd=tmp_path)
    assert "Next: python translate.py" in printed
    log = (tmp_path / "runs/smoke/log.jsonl").read_text(encoding="utf-8").splitlines()
    losses = [row["loss"] for row in map(json.loads, log) if row["kind"] == "train"]
    assert losses[-1] < losses[0] / 4

    (tmp_path / "runs/smoke/model.pt").rename(tmp_path / "copy.pt")  # that file alone is enough
    settings = make_settings({"preset": "smoke", "out": str(tmp_path / "unused")})
    english, spanish = zip(*texts(load_splits(settings)[0]["test"], settings), strict=True)
    lines = command("translate.py", "--model", "copy.pt", cwd=tmp_path, text="\n".join(english))
    assert sum(a == b for a, b in zip(lines.splitlines(), spanish, strict=True)) >= 95
    assert Translator.load(tmp_path / "copy.pt").translate(english) == lines.splitlines()


def test_a_fresh_clone_translates_with_the_starter(tmp_path):
    assert command("translate.py", "The house is big.", cwd=tmp_path) == "La casa es grande.\n"
