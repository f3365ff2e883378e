"""Pieces of transformer.py, used in the ways that people use them in their own code."""

import inspect
import math

import pytest
import torch
from torch.testing import assert_close

import transformer
from transformer import Config, KVCache, MultiHeadAttention, PerHeadAttention, SingleHeadAttention

CAUSAL = torch.tril(torch.ones(5, 5))


@pytest.fixture(params=["single", "per-head", "batched", "grouped"])
def layer(request):
    torch.manual_seed(0)
    return {
        "single": SingleHeadAttention(8),
        "per-head": PerHeadAttention(8, 2),
        "batched": MultiHeadAttention(8, 2),
        "grouped": MultiHeadAttention(8, 4, 2, rotary_base=100),
    }[request.param]


@pytest.mark.parametrize(
    "mask",
    [
        CAUSAL,
        CAUSAL.long(),
        torch.ones(2, 5, dtype=torch.bool),
        torch.ones(2, 2, 5, 5, dtype=torch.bool),
        torch.ones(2, 1, 1, 5, dtype=torch.bool),
    ],
    ids=["floats", "integers", "[B, S]", "[B, H, Q, M]", "[B, 1, 1, M]"],
)
def test_a_mask_that_would_be_misread_is_refused_with_what_is_wanted(layer, mask):
    with pytest.raises(ValueError, match=r"boolean, and \[Q, M\], \[B, Q, M\]"):
        layer(torch.randn(2, 5, 8), mask=mask)


def test_every_shape_that_broadcasts_is_the_same_mask(layer):
    x = torch.randn(2, 5, 8)
    for mask in CAUSAL.bool(), torch.arange(5) < 3, torch.arange(5)[None] < 3:
        assert_close(layer(x, mask=mask), layer(x, mask=mask.expand(2, 5, 5)))


def test_batched_heads_also_take_torchs_additive_mask():
    layer, x = MultiHeadAttention(8, 2), torch.randn(2, 5, 8)
    additive = torch.zeros(5, 5).masked_fill(CAUSAL == 0, -math.inf)
    assert_close(layer(x, mask=additive), layer(x, mask=CAUSAL.bool()))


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


def test_the_batched_class_works_when_copied_alone():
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
