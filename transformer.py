"""The Transformer of "Attention Is All You Need" (Vaswani et al. 2017), in one file.

A translator answers one question over and over: given the source sentence and the translation
so far, which token comes next? The encoder reads the source once; the decoder gives the answers.

                                              scores for "La casa roja [EOS]"
                                                            ^
                                                embedding table, transposed
                                                            ^
          ENCODER                                DECODER    |
        +----------------+                     +------------+----------+
        | feed-forward   |---- memory ---+     | feed-forward          |
    6 x |       ^        |               |     |       ^               |
        | self-attention |               +---->| cross-attention       | x 6
        +-------+--------+                     |       ^               |
                ^                              | masked self-attention |
                |                              +------------+----------+
                |                                           ^
      embedding + positions                       embedding + positions
                ^                                           ^
      "The red house [EOS]"                       "[BOS] La casa roja"

Contents
    1. Embeddings and positions     tokens become vectors
    2. Attention and masks          vectors gather from one another
    3. Attention heads              one head, many heads, the cache, all heads at once
    4. Blocks                       attention and feed-forward, stacked
    5. Models                       the translator, and a decoder-only language model
    6. Decoding                     the plain loop, greedy search, beam search; sampling
    7. Training                     loss, schedules, batches, device; then two speed-ups

To copy a section, take the imports and token ids below, and the sections that its heading names.
"§3.2" and "eq. 1" point into the paper. Where the code departs from the paper, it says why.
A "Successor" is what today's models use instead. Skip those at first: they are off by default.

Shapes (these letters are sizes, not the paper's matrices Q, K and V)
    B  sentences in a batch     D  model width              V  vocabulary size
    S  source length            H  query heads              K  beams per sentence
    T  target length            G  key/value heads          N  tokens in a batch, B * T
    L  either length            E  head width, D / H        Q, M  how many queries, keys

Masks are boolean, and True means "may attend". Padding always goes on the right.
"""

import math
from collections import defaultdict
from dataclasses import dataclass, fields
from itertools import takewhile
from typing import Any, Literal, get_args

import torch
import torch.nn.functional as F
from torch import Tensor, nn
from torch.optim.optimizer import ParamsT

# Three token ids are not text: the filler that makes a batch rectangular, and the marks for the
# beginning and the end of a sentence. Set them to your tokenizer's.
PAD, BOS, EOS = 0, 1, 2


# ==================================================================================================
# 1. Embeddings and positions (needs no other section)
#
# A token is a piece of a word, known by its number. A learned table turns each number into a
# vector. Attention ignores the order of those vectors, so "dog bites man" would equal
# "man bites dog": we have to write each token's position into its vector.


def sinusoidal_positions(positions: Tensor, d_model: int) -> Tensor:
    """Describe each position by the hands of D / 2 clocks, from fast to slow (§3.5).

    Fast hands tell neighbours apart and slow hands tell the start from the end. A move of three
    positions turns each hand by the same angle wherever it starts, so "three tokens back" is one
    linear map, which a layer can learn.                                           [L] -> [L, D]
    """
    # Radians per position, from 1 down to about 1 / 10,000.
    speeds = 10_000 ** (-torch.arange(0, d_model, 2, device=positions.device) / d_model)  # [D/2]
    angles = positions[:, None] * speeds  # [L, D/2]
    hands = torch.stack([angles.sin(), angles.cos()], dim=-1)  # [L, D/2, 2]
    return hands.flatten(1)[:, :d_model]  # sin, cos, sin, cos, ...; an odd D drops the last


class TokenEmbedding(nn.Module):
    """One table for both ends of the model: tokens to vectors, and vectors to scores (§3.4)."""

    def __init__(
        self, vocab_size: int, d_model: int, dropout: float = 0.0, positions: str = "sinusoidal"
    ) -> None:
        super().__init__()
        self.sinusoids = positions not in ("rotary", "none")  # True, as in the paper, by default
        # Entries of about 1 / sqrt(D) keep logits(), a sum of D products, near 1 at any width.
        self.table = nn.Parameter(torch.randn(vocab_size, d_model) / math.sqrt(d_model))  # [V, D]
        self.dropout = nn.Dropout(dropout)

    def forward(self, tokens: Tensor, start: int = 0) -> Tensor:
        """`start` is the first token's position: 0 until we meet the cache.  [B, L] -> [B, L, D]"""
        d_model = self.table.size(1)
        # The factor brings the entries up to about 1, or the positions would drown them out.
        x = F.embedding(tokens, self.table) * math.sqrt(d_model)
        if self.sinusoids:
            places = torch.arange(start, start + tokens.size(1), device=tokens.device)
            x = x + sinusoidal_positions(places, d_model).to(x.dtype)
        return self.dropout(x)

    def logits(self, x: Tensor) -> Tensor:
        """Score every token by how well its row matches x.  [..., D] -> [..., V]"""
        return F.linear(x, self.table)


# ==================================================================================================
# 2. Attention and masks (needs no other section)
#
# Attention is a soft dictionary look-up. Each position asks with a query ("I am an adjective:
# where is my noun?"). Each position also offers a key ("I am a noun") and a value ("feminine,
# singular"). The answer is an average of the values, weighted by how well the keys fit the query.


def attention(
    query: Tensor,  # [..., Q, E]
    key: Tensor,  # [..., M, E]
    value: Tensor,  # [..., M, E]
    mask: Tensor | None = None,  # broadcasts to [..., Q, M]
) -> tuple[Tensor, Tensor]:
    """Scaled dot-product attention (§3.2.1, eq. 1): the answers, and the weights behind them."""
    if mask is not None:  # these four lines only catch wrong masks: skip them
        lacks_rows = mask.ndim == 2 and len(mask) not in (1, query.size(-2))
        if mask.dtype != torch.bool or lacks_rows or mask.ndim > max(3, query.ndim, key.ndim):
            raise ValueError("a mask is boolean, and [Q, M], [B, Q, M] or, for padding, [B, 1, M]")
    # A sum of E random products grows like sqrt(E). Unscaled, it would push the softmax to all or
    # nothing, where there is almost no gradient to learn from.
    scores = query @ key.transpose(-2, -1) / math.sqrt(query.size(-1))  # [..., Q, M]
    if mask is not None:
        scores = scores.masked_fill(~mask, -math.inf)  # exp(-inf) = 0: no weight at all
    weights = scores.softmax(dim=-1)  # each query's weights add up to 1
    return weights @ value, weights  # [..., Q, E], [..., Q, M]


def padding_mask(tokens: Tensor) -> Tensor:
    """Hide the filler from every query.  [B, S] -> [B, 1, S]

    The 1 stands for all queries. Without it, if B equals Q, sentence i's mask lands on query i.
    """
    return (tokens != PAD)[:, None, :]


def causal_mask(tokens: Tensor, start: int = 0) -> Tensor:
    """Hide the future, so that a position cannot read the token that it must predict (§3.2.3).

    query 0    1 0 0        `start`, 0 until section 6, counts earlier tokens that all may see.
    query 1    1 1 0        Filler comes last, so this hides it from real tokens too.
    query 2    1 1 1        [B, T] -> [1, T, start + T]
    """
    positions = torch.arange(start + tokens.size(1), device=tokens.device)
    return (positions[start:, None] >= positions)[None]  # query i may see key j if i >= j


def rotate(x: Tensor, *, start: int = 0, base: float = 10_000) -> Tensor:
    """Successor to the sinusoids of section 1: rotary positions (Su et al. 2021).

    Add nothing to the embedding. Take each query and key as E / 2 clock hands, and turn them by the
    token's position. A dot product sees only the angle between two hands, so position counts
    only as distance, and "the word before me" is learned once for all places.  [..., L, E] -> same
    """
    across, up = x.chunk(2, dim=-1)  # the tips of the hands, [..., L, E/2]
    speeds = base ** (-torch.arange(0, x.size(-1), 2, device=x.device) / x.size(-1))  # [E/2]
    angles = torch.arange(start, start + x.size(-2), device=x.device)[:, None] * speeds  # [L, E/2]
    cos, sin = angles.cos().to(x.dtype), angles.sin().to(x.dtype)
    return torch.cat([across * cos - up * sin, across * sin + up * cos], dim=-1)


# ==================================================================================================
# 3. Attention heads (needs 2)
#
# A head learns what to ask, what to offer and what to hand over. Here are three versions, each
# mending a fault of the one before. The model uses the third by default. All are called alike:
#
#     layer(x)                       self-attention: x looks at x
#     layer(x, mask=causal)          masked self-attention: x looks at its own past
#     layer(x, memory, mask=padding) cross-attention: x looks at `memory`, the encoded source
#
# with x [B, Q, D], memory [B, M, D], a mask that broadcasts to [B, Q, M], and a result like x.


class SingleHeadAttention(nn.Module):
    """Three projections make queries, keys and values; a fourth maps the answer back to D."""

    def __init__(self, d_model: int, d_head: int | None = None) -> None:
        super().__init__()
        d_head = d_head or d_model
        self.query = nn.Linear(d_model, d_head, bias=False)
        self.key = nn.Linear(d_model, d_head, bias=False)
        self.value = nn.Linear(d_model, d_head, bias=False)
        self.output = nn.Linear(d_head, d_model, bias=False)

    def forward(
        self, x: Tensor, memory: Tensor | None = None, *, mask: Tensor | None = None
    ) -> Tensor:
        seen = x if memory is None else memory  # x asks; `seen` supplies the keys and values
        answer, _ = attention(self.query(x), self.key(seen), self.value(seen), mask)  # [B, Q, E]
        return self.output(answer)


class PerHeadAttention(nn.Module):
    """Several narrow heads side by side (§3.2.2).

    One head has one set of weights per position: if it looks at the subject and the object, it
    gets a blur of both. H heads of width D / H ask H questions, for the same number of parameters.
    """

    def __init__(self, d_model: int, heads: int) -> None:
        super().__init__()
        self.heads = nn.ModuleList(
            SingleHeadAttention(d_model, d_model // heads) for _ in range(heads)
        )

    def forward(
        self, x: Tensor, memory: Tensor | None = None, *, mask: Tensor | None = None
    ) -> Tensor:
        # The paper joins the answers and multiplies by one output matrix. That is the same as
        # multiplying each answer by its own slice of the matrix, and adding up.
        return torch.stack([head(x, memory, mask=mask) for head in self.heads]).sum(dim=0)


class KVCache:
    """The keys and values that one batch of translations has computed so far.

    The heads above project every token at every call. But a translation grows by one token at a
    time, and the causal mask hides the newcomer from the earlier ones, so their keys and values
    never change. Keep them, and a step has one token to project. Old queries are not needed again.

    The caller owns the cache and passes it in, so one model can serve many translations at once.
    Only decoding (section 6) does so: until then, you can read every `cache` as None.
    """

    def __init__(self) -> None:
        self.length = 0  # tokens fed so far, and so the position of the next one
        # For each attention layer, its keys and its values, as [rows, heads, tokens, E]:
        self.prefix: dict[nn.Module, tuple[Tensor, Tensor]] = {}  # a row per translation; it grows
        self.memory: dict[nn.Module, tuple[Tensor, Tensor]] = {}  # a row per source; made once

    def extend(self, layer: nn.Module, key: Tensor, value: Tensor) -> tuple[Tensor, Tensor]:
        """Add the new tokens' keys and values to a layer's, and return them all."""
        if layer in self.prefix:
            old_key, old_value = self.prefix[layer]
            key, value = torch.cat([old_key, key], dim=-2), torch.cat([old_value, value], dim=-2)
        self.prefix[layer] = key, value
        return key, value

    def select_prefixes(self, rows: Tensor) -> None:
        """Go on with these translations, in this order. A row may be named twice, or not at all."""
        for layer, (key, value) in self.prefix.items():
            self.prefix[layer] = key.index_select(0, rows), value.index_select(0, rows)

    def select_sources(self, rows: Tensor) -> None:
        """Go on with these source sentences only."""
        for layer, (key, value) in self.memory.items():
            self.memory[layer] = key.index_select(0, rows), value.index_select(0, rows)


class MultiHeadAttention(nn.Module):
    """All heads at once, with an optional cache.

    A loop over heads makes many small matrix products, and hardware prefers a few large ones. So
    project for all heads together, and cut the result into heads along a new batch dimension.

    With `kv_heads` < `heads`, each group of query heads shares one key/value head, which shrinks
    the cache by that ratio: grouped-query attention (Ainslie et al. 2023).
    """

    def __init__(
        self, d_model: int, heads: int, kv_heads: int | None = None, *, rotary_base: float = 0
    ) -> None:
        super().__init__()
        kv_heads = kv_heads or heads
        if d_model % heads or heads % kv_heads:
            raise ValueError("heads must divide d_model, and kv_heads must divide heads")
        self.d_head = d_model // heads
        self.group_size = heads // kv_heads
        self.rotary_base = rotary_base  # 0 for no rotary positions
        self.query = nn.Linear(d_model, d_model, bias=False)
        self.key = nn.Linear(d_model, kv_heads * self.d_head, bias=False)
        self.value = nn.Linear(d_model, kv_heads * self.d_head, bias=False)
        self.output = nn.Linear(d_model, d_model, bias=False)

    def split_heads(self, x: Tensor) -> Tensor:
        """[B, L, H * E] -> [B, H, L, E], and likewise with G for H."""
        return x.unflatten(-1, (-1, self.d_head)).transpose(-3, -2)

    def keys_and_values(self, seen: Tensor) -> tuple[Tensor, Tensor]:
        """[B, M, D] -> two of [B, G, M, E]"""
        return self.split_heads(self.key(seen)), self.split_heads(self.value(seen))

    def project(
        self, x: Tensor, memory: Tensor | None, cache: "KVCache | None"
    ) -> tuple[Tensor, Tensor, Tensor]:
        """Queries [B, H, Q, E], and keys and values [B, H, M, E]."""
        query = self.split_heads(self.query(x))
        if not cache or memory is None or self not in cache.memory:  # always, until section 6
            key, value = self.keys_and_values(x if memory is None else memory)
        else:  # the source never changes, so its keys and values are made only once
            key, value = cache.memory[self]
        # On a first reading, go on to forward(). The rest is for section 6, and for successors.
        if cache and memory is not None:  # cached cross-attention
            cache.memory[self] = key, value
            # A search may try K translations of each source. Laid end to end, they share its keys.
            query = query.transpose(-3, -2).reshape(*memory.shape[:-2], -1, x.size(-1))
            query = self.split_heads(query)  # [B * K, H, T, E] has become [B, H, K * T, E]
        if self.rotary_base and memory is None:  # Successor: rotary positions, in self-attention
            start = cache.prefix[self][0].size(-2) if cache and self in cache.prefix else 0
            query, key = (rotate(v, start=start, base=self.rotary_base) for v in (query, key))
        if cache and memory is None:  # cached self-attention: x holds just the new tokens
            key, value = cache.extend(self, key, value)
        if self.group_size > 1:  # lend each key/value head to its whole group: G -> H
            key = key.repeat_interleave(self.group_size, dim=-3)
            value = value.repeat_interleave(self.group_size, dim=-3)
        return query, key, value

    def forward(
        self,
        x: Tensor,
        memory: Tensor | None = None,
        *,
        mask: Tensor | None = None,
        cache: "KVCache | None" = None,
    ) -> Tensor:
        query, key, value = self.project(x, memory, cache)
        mask = None if mask is None else self.mask_for_heads(mask, query)
        # This is attention() of section 2 as one call, which most devices run as one fast kernel.
        answers = F.scaled_dot_product_attention(query, key, value, mask)  # [B, H, Q, E]
        return self.output(answers.transpose(-3, -2).reshape(x.shape))  # join the heads: [B, Q, D]

    def mask_for_heads(self, mask: Tensor, query: Tensor) -> Tensor:
        """Give every head the same mask: [B, Q, M] -> [B, 1, Q, M]. Skip the body: it is checks."""
        # torch also takes floats, and adds them to the scores. 0 and -inf work; 1 and 0 would leak.
        additive = mask.is_floating_point() and (mask.min(), mask.max()) != (0, 1)
        lacks_rows = mask.ndim == 2 and len(mask) not in (1, query.size(-2))
        if not (mask.dtype == torch.bool or additive) or lacks_rows or mask.ndim > 3:
            raise ValueError("a mask is boolean, and [Q, M], [B, Q, M] or, for padding, [B, 1, M]")
        return mask[:, None] if mask.ndim == 3 and query.ndim > 3 else torch.atleast_2d(mask)

    def weights(
        self, x: Tensor, memory: Tensor | None = None, *, mask: Tensor | None = None
    ) -> Tensor:
        """Only for plots, so skip it: where each head looks in forward(), as [B, H, Q, M]."""
        query, key, _ = self.project(x, memory, cache=None)
        mask = None if mask is None else self.mask_for_heads(mask, query)
        value = torch.eye(key.size(-2)).to(key)  # with the identity matrix for values ...
        return F.scaled_dot_product_attention(query, key, value, mask)  # weights @ value = weights


# ==================================================================================================
# 4. Blocks (needs 2, 3)
#
# Attention moves information between positions; a feed-forward layer then works on what each
# position has gathered. Neither replaces its input. Each adds a correction to it, so a token's
# vector is a running draft, and gradients have a straight road back through a deep stack.


@dataclass(frozen=True, kw_only=True)
class Config:
    """A model's shape. The defaults are the sizes of the paper's base model (table 3)."""

    vocab_size: int = 37_000  # tokens in the vocabulary, shared by both languages
    d_model: int = 512  # width of a token's vector
    d_ff: int = 2048  # width inside a feed-forward layer
    heads: int = 8  # attention heads
    kv_heads: int = 0  # key/value heads; 0 gives every head its own
    encoder_layers: int = 6  # blocks in the encoder
    decoder_layers: int = 6  # blocks in the decoder
    pre_norm: bool = True  # where the layer norms stand: before each sublayer, or after it
    dropout: float = 0.1  # share of activations zeroed in training, against learning by heart
    # Skip the rest of this class at first: parts to swap later. The defaults are the paper's.
    attention: Literal["single", "per-head", "batched"] = "batched"
    positions: Literal["sinusoidal", "rotary", "none"] = "sinusoidal"
    norm: Literal["layer", "rms"] = "layer"
    feed_forward: Literal["relu", "swiglu"] = "relu"
    rotary_base: float = 10_000  # see rotate()

    def __post_init__(self) -> None:
        for field in fields(Config):
            if (values := get_args(field.type)) and getattr(self, field.name) not in values:
                raise ValueError(f"{field.name} must be one of {', '.join(values)}")
        if self.attention != "batched" and (self.positions == "rotary" or self.kv_heads):
            raise ValueError("rotary positions and kv_heads need batched attention")
        if self.positions == "rotary" and self.d_model // self.heads % 2:
            raise ValueError("rotary positions need an even head width, d_model / heads")


class FeedForward(nn.Module):
    """Widen, keep what is positive, narrow again; each position alone (§3.3, eq. 2).

    Think of d_ff detectors: `hidden` holds the pattern that each one fires on, and `output` holds
    what it then adds to the token's vector.                              [B, L, D] -> [B, L, D]
    """

    def __init__(self, d_model: int, d_ff: int) -> None:
        super().__init__()
        self.hidden = nn.Linear(d_model, d_ff)
        self.output = nn.Linear(d_ff, d_model)

    def forward(self, x: Tensor) -> Tensor:
        return self.output(F.relu(self.hidden(x)))


class SwiGLU(nn.Module):
    """Successor to FeedForward (Shazeer 2020): one projection opens a gate for another.

    In a product, one feature can turn another up or down. SiLU is a ReLU with a rounded corner.
    There are three matrices, so two thirds of d_ff gives the same size.   [B, L, D] -> [B, L, D]
    """

    def __init__(self, d_model: int, d_ff: int) -> None:
        super().__init__()
        self.gate = nn.Linear(d_model, d_ff, bias=False)
        self.hidden = nn.Linear(d_model, d_ff, bias=False)
        self.output = nn.Linear(d_ff, d_model, bias=False)

    def forward(self, x: Tensor) -> Tensor:
        return self.output(F.silu(self.gate(x)) * self.hidden(x))


def make_norm(config: Config) -> nn.Module:
    """Layer norm gives a token's vector mean 0 and variance 1, then a learned scale and shift."""
    # Successor: RMSNorm (Zhang and Sennrich 2019) only divides by the root of the mean square, and
    # scales. It is the steady size that helps; the mean and the shift are not missed.
    kind = nn.LayerNorm if config.norm == "layer" else nn.RMSNorm
    return kind(config.d_model, eps=1e-5)


class Residual(nn.Module):
    """Wrap a sublayer, attention or feed-forward, in "Add & Norm" (§3.1) and dropout (§5.4).

    The paper normalises the sum. By default we normalise only the sublayer's input, which leaves
    the straight road untouched and makes the start of training stabler (Xiong et al. 2020).
    """

    def __init__(self, sublayer: nn.Module, config: Config) -> None:
        super().__init__()
        self.sublayer = sublayer
        self.norm = make_norm(config)
        self.dropout = nn.Dropout(config.dropout)
        self.pre_norm = config.pre_norm

    def forward(self, x: Tensor, *args: Any, **kwargs: Any) -> Tensor:
        """Further arguments go to the sublayer as they are.  [B, L, D] -> [B, L, D]"""
        if kwargs.get("cache") is None:  # skip these two lines: the simple heads take no cache
            kwargs.pop("cache", None)
        if self.pre_norm:
            return x + self.dropout(self.sublayer(self.norm(x), *args, **kwargs))
        return self.norm(x + self.dropout(self.sublayer(x, *args, **kwargs)))


def make_attention(config: Config) -> nn.Module:  # by default a MultiHeadAttention: skip the body
    if config.attention == "single":
        return SingleHeadAttention(config.d_model)
    if config.attention == "per-head":
        return PerHeadAttention(config.d_model, config.heads)
    base = config.rotary_base if config.positions == "rotary" else 0
    return MultiHeadAttention(config.d_model, config.heads, config.kv_heads, rotary_base=base)


def make_feed_forward(c: Config) -> nn.Module:  # by default a FeedForward
    return (FeedForward if c.feed_forward == "relu" else SwiGLU)(c.d_model, c.d_ff)


class EncoderBlock(nn.Module):
    """Look at the sentence, then think (§3.1).  [B, S, D] -> [B, S, D]"""

    def __init__(self, config: Config) -> None:
        super().__init__()
        self.self_attention = Residual(make_attention(config), config)  # a MultiHeadAttention
        self.feed_forward = Residual(make_feed_forward(config), config)  # a FeedForward

    def forward(self, x: Tensor, *, mask: Tensor, cache: KVCache | None = None) -> Tensor:
        x = self.self_attention(x, mask=mask, cache=cache)  # a cache: only in a decoder-only model
        return self.feed_forward(x)


class DecoderBlock(nn.Module):
    """Look at the translation so far, then at the source, then think.  [B, T, D] -> [B, T, D]"""

    def __init__(self, config: Config) -> None:
        super().__init__()
        self.self_attention = Residual(make_attention(config), config)
        self.cross_attention = Residual(make_attention(config), config)
        self.feed_forward = Residual(make_feed_forward(config), config)

    def forward(
        self,
        x: Tensor,
        memory: Tensor,  # the encoder's output, [B, S, D]
        *,
        target_mask: Tensor,  # causal, [1, T, T]
        source_mask: Tensor,  # padding, [B, 1, S]
        cache: KVCache | None = None,
    ) -> Tensor:
        x = self.self_attention(x, mask=target_mask, cache=cache)
        x = self.cross_attention(x, memory, mask=source_mask, cache=cache)
        return self.feed_forward(x)


# ==================================================================================================
# 5. Models (needs 1, 2, 3, 4)
#
# Embed, pass through the blocks, score the vocabulary. In training the decoder is given the true
# translation, one step late ("teacher forcing"). Thanks to the causal mask, one pass then asks
# every question of the sentence at once:
#
#     decoder input      [BOS]  La    casa  roja
#     should predict     La     casa  roja  [EOS]


def shift_right(target: Tensor) -> Tensor:
    """The decoder's input for a target that ends in EOS.  [B, T] -> [B, T]"""
    return F.pad(target[:, :-1], (1, 0), value=BOS)


def final_norm(config: Config) -> nn.Module:
    """Pre-norm blocks leave their sum unnormalised, so a stack of them ends in one more norm."""
    return make_norm(config) if config.pre_norm else nn.Identity()


class Transformer(nn.Module):
    """The encoder-decoder model of the paper's figure 1."""

    def __init__(self, config: Config) -> None:
        super().__init__()
        self.config = c = config
        self.embedding = TokenEmbedding(c.vocab_size, c.d_model, c.dropout, c.positions)
        self.encoder = nn.ModuleList(EncoderBlock(config) for _ in range(config.encoder_layers))
        self.encoder_norm = final_norm(config)
        self.decoder = nn.ModuleList(DecoderBlock(config) for _ in range(config.decoder_layers))
        self.decoder_norm = final_norm(config)

    def encode(self, source: Tensor) -> tuple[Tensor, Tensor]:
        """Read the source.  [B, S] -> memory [B, S, D], and its padding mask [B, 1, S]"""
        x, mask = self.embedding(source), padding_mask(source)
        for block in self.encoder:
            x = block(x, mask=mask)
        return self.encoder_norm(x), mask

    def decode(
        self, prefix: Tensor, memory: Tensor, source_mask: Tensor, cache: KVCache | None = None
    ) -> Tensor:
        """For each position, a vector that describes the next token.  [B, T] -> [B, T, D]

        With a cache, pass only the tokens that it has not seen yet.
        """
        start = cache.length if cache else 0
        x, target_mask = self.embedding(prefix, start), causal_mask(prefix, start)
        for block in self.decoder:
            x = block(x, memory, target_mask=target_mask, source_mask=source_mask, cache=cache)
        if cache:
            cache.length += prefix.size(1)
        return self.decoder_norm(x)

    def forward(self, source: Tensor, prefix: Tensor) -> Tensor:
        """Scores (logits) for the token after each position.  [B, S], [B, T] -> [B, T, V]"""
        memory, source_mask = self.encode(source)
        return self.embedding.logits(self.decode(prefix, memory, source_mask))


class DecoderOnlyTransformer(nn.Module):
    """A language model in the manner of GPT: it continues a text, and has no source to look at.

    A decoder block without cross-attention is just an encoder block under a causal mask.
    """

    def __init__(self, config: Config) -> None:
        super().__init__()
        self.config = c = config
        self.embedding = TokenEmbedding(c.vocab_size, c.d_model, c.dropout, c.positions)
        self.blocks = nn.ModuleList(EncoderBlock(config) for _ in range(config.decoder_layers))
        self.norm = final_norm(config)

    def forward(self, tokens: Tensor, cache: KVCache | None = None) -> Tensor:
        """Scores for the token after each position.  [B, T] -> [B, T, V]"""
        start = cache.length if cache else 0
        x, mask = self.embedding(tokens, start), causal_mask(tokens, start)
        for block in self.blocks:
            x = block(x, mask=mask, cache=cache)
        if cache:
            cache.length += tokens.size(1)
        return self.embedding.logits(self.norm(x))


# ==================================================================================================
# 6. Decoding (needs 1, 2, 3, 4, 5)
#
# Now there is no true translation to feed in, so the model eats its own output: start from BOS,
# pick a token, append it, and go on until EOS. Each search takes a padded source [B, S] and
# returns token ids without BOS and EOS. Call model.eval() first, to turn dropout off.


def length_limits(source: Tensor) -> Tensor:
    """The most tokens that each translation may have, in case EOS never comes.  [B, S] -> [B]

    The paper's limit, the source's length plus 50 (§6.1), is too much for a one-word source.
    """
    if EOS in (PAD, BOS):  # a search never writes those two, so it could not end
        raise ValueError("EOS needs an id of its own, other than PAD's and BOS's")
    return 2 * (source != PAD).sum(dim=1) + 10


def next_log_probs(model: Transformer, x: Tensor, length: int, limits: Tensor) -> Tensor:
    """Log-probabilities of the token that follows `length` others, with -inf for forbidden ones.

    x is the decoder's output, of which only the last position matters, and `limits` [B] comes from
    length_limits().                                                         [B, T, D] -> [B, V]
    """
    log_probs = model.embedding.logits(x[:, -1]).log_softmax(dim=-1, dtype=torch.float32)
    log_probs[:, PAD] = log_probs[:, BOS] = -math.inf
    if length == 0:  # saying nothing takes no risks, and would often get the best score
        log_probs[:, EOS] = -math.inf
    if (at_limit := limits <= length).any():  # only EOS is left
        log_probs[at_limit, :EOS] = log_probs[at_limit, EOS + 1 :] = -math.inf
    return log_probs


@torch.inference_mode()
def uncached_search(model: Transformer, source: Tensor) -> list[list[int]]:
    """The plain loop: reread the whole prefix, and append the likeliest token."""
    memory, source_mask = model.encode(source)
    limits = length_limits(source)
    prefix = source.new_full((len(source), 1), BOS)  # [B, 1], growing to [B, T]
    while not (prefix == EOS).any(dim=1).all():
        x = model.decode(prefix, memory, source_mask)  # [B, T, D]
        token = next_log_probs(model, x, prefix.size(1) - 1, limits).argmax(dim=-1)  # [B]
        prefix = torch.cat([prefix, token[:, None]], dim=1)
    return [row[1 : row.index(EOS)] for row in prefix.tolist()]


@torch.inference_mode()
def greedy_search(model: Transformer, source: Tensor) -> list[list[int]]:
    """The same translations, without the plain loop's two kinds of waste.

    That loop decodes 1 + 2 + ... + T positions to write T tokens; with the cache it takes T. And it
    works on every sentence until the longest has ended; here a finished one leaves the batch.
    """
    if model.config.attention != "batched":  # the two simple attentions have no cache
        return uncached_search(model, source)
    memory, source_mask = model.encode(source)
    limits, cache = length_limits(source), KVCache()
    results: list[list[int]] = [[] for _ in source]
    sentences = torch.arange(len(source), device=source.device)  # which sentence each row holds
    token = source.new_full((len(source),), BOS)
    while len(sentences):
        x = model.decode(token[:, None], memory, source_mask, cache)  # [B, 1, D]
        written = cache.length - 1  # BOS does not count
        token = next_log_probs(model, x, written, limits[sentences]).argmax(dim=-1)  # [B]
        keep = (token != EOS).nonzero()[:, 0]  # the numbers of the rows that go on
        if len(keep) < len(sentences):
            sentences, token = sentences[keep], token[keep]
            memory, source_mask = memory[keep], source_mask[keep]
            cache.select_prefixes(keep)
            cache.select_sources(keep)
        for sentence, token_id in zip(sentences.tolist(), token.tolist(), strict=True):
            results[sentence].append(token_id)
    return results


def length_penalty(length: Tensor | int, alpha: float) -> Tensor | float:
    """Every token lowers a sentence's log-probability, so short ones would win too often.

    Log-probabilities are negative, so dividing by this lifts the longer ones (§6.1, from Wu et al.
    2016). alpha is 0 for no help, or more.
    """
    return ((5 + length) / 6) ** alpha


@torch.inference_mode()
def beam_search(
    model: Transformer, source: Tensor, *, beam: int = 4, alpha: float = 0.6
) -> list[list[int]]:
    """Keep the K likeliest prefixes ("beams") of each sentence, not just one.

    Greedy search cannot take back "El" when the noun turns out to be "casa". Here "La" is still in
    the running, and overtakes it. A beam's score is the sum of its tokens' log-probabilities.
    """
    memory, source_mask = model.encode(source)
    limits, cache = length_limits(source), KVCache()
    results: list[list[int]] = [[] for _ in source]  # each sentence's best finished translation
    best = torch.full((len(source),), -math.inf, device=source.device)  # [B], their scores
    sentences = torch.arange(len(source), device=source.device)  # those still being searched
    prefixes = source.new_full((len(source), 1), BOS)  # [B * K, T]: row b * K + k is beam k of b
    scores = torch.zeros(len(source), 1, device=source.device)  # [B, K]; at first K is 1
    while len(sentences):
        width, vocab_size = scores.size(1), model.config.vocab_size  # K, V
        written = prefixes.size(1) - 1  # BOS does not count
        if model.config.attention == "batched":  # the default; you can skip the `else`
            x = model.decode(prefixes[:, -1:], memory, source_mask, cache)  # [B * K, 1, D]
        else:  # no cache: reread every beam, each beside its own copy of the source
            copies = memory.repeat_interleave(width, 0), source_mask.repeat_interleave(width, 0)
            x = model.decode(prefixes, *copies)

        # Extend every beam by every token, and keep the K best of each sentence's K * V candidates.
        log_probs = next_log_probs(model, x, written, limits.repeat_interleave(width))  # [B * K, V]
        candidates = log_probs.add_(scores.view(-1, 1)).view(len(sentences), -1)  # [B, K * V]
        scores, choices = candidates.topk(min(beam, candidates.size(1)))  # [B, K], best first
        tokens = choices % vocab_size  # candidate k * V + v is beam k, followed by token v
        first_rows = width * torch.arange(len(sentences), device=source.device)  # [B], of beam 0
        parents = first_rows[:, None] + choices // vocab_size  # [B, K], the rows that they extend

        # A candidate that ends in EOS is finished: record it if it is the best yet, and retire it.
        finished = scores.masked_fill(tokens != EOS, -math.inf)
        top, which = (finished / length_penalty(written + 1, alpha)).max(dim=1)  # [B]; EOS counts
        for row in (top > best).nonzero()[:, 0].tolist():
            results[int(sentences[row])] = prefixes[parents[row, which[row]], 1:].tolist()
        best = torch.maximum(best, top)
        scores = scores.masked_fill(tokens == EOS, -math.inf)

        # Scores only fall. So a sentence is done when no beam could win even at full length.
        hope = scores.amax(dim=1) / length_penalty(limits + 1, alpha)  # [B]
        keep = (hope > best).nonzero()[:, 0]
        if len(keep) < len(sentences):
            sentences, limits, best = sentences[keep], limits[keep], best[keep]
            scores, tokens, parents = scores[keep], tokens[keep], parents[keep]
            memory, source_mask = memory[keep], source_mask[keep]
            cache.select_sources(keep)

        # Each new beam inherits its parent's tokens, and so must inherit its keys and values.
        prefixes = torch.cat([prefixes[parents.flatten()], tokens.view(-1, 1)], dim=1)
        cache.select_prefixes(parents.flatten())
    return results


@torch.inference_mode()
def generate(
    model: DecoderOnlyTransformer,
    prompts: list[list[int]],
    *,
    max_new_tokens: int,
    temperature: float = 0.0,  # 0 is greedy; the higher, the better an unlikely token's chance
    top_k: int = 0,  # unless greedy, draw from only so many of the likeliest tokens; 0 for all
    top_p: float = 1.0,  # and of those, from the fewest that hold this much of the probability
    end: int | None = None,  # the token that ends a text; it is left out
) -> list[list[int]]:
    """Continue each prompt, greedily or by drawing lots. A translator does not need this: skip it.

    No row needs filler: all start at the shortest prompt's end, and a longer one ignores its pick.
    """
    if not all(prompts) or min(temperature, top_k, top_p, max_new_tokens) < 0:
        raise ValueError("every prompt needs a token, and no setting may be negative")
    cache = KVCache() if model.config.attention == "batched" else None
    results: list[list[int]] = [[] for _ in prompts]
    while not all(end in result or len(result) >= max_new_tokens for result in results):
        texts = [prompt + result for prompt, result in zip(prompts, results, strict=True)]
        length = min(map(len, texts))
        unread = [text[cache.length if cache else 0 : length] for text in texts]
        logits = model(torch.tensor(unread, device=model.embedding.table.device), cache)[:, -1]
        tokens = logits.argmax(dim=-1, keepdim=True)  # [B, 1]
        if temperature:
            logits, ranked = logits.topk(min(top_k, logits.size(1)) or logits.size(1))  # best first
            probs = (logits.float() / temperature).softmax(dim=-1)
            ahead = probs.cumsum(dim=-1) - probs  # what the likelier tokens hold between them
            tokens = ranked.gather(1, probs.masked_fill(ahead > top_p, 0).multinomial(1))
        for text, result, token in zip(texts, results, tokens.tolist(), strict=True):
            if len(text) == length:  # else its prompt has not run out yet
                result += token
    return [list(takewhile(lambda t: t != end, result[:max_new_tokens])) for result in results]


# ==================================================================================================
# 7. Training (needs no other section)
#
# A training step takes a batch, measures how surprised the model is by each true next token, and
# nudges the weights to lessen that surprise. train.py has the loop; here are its parts.


def smoothed_loss(log_probs: Tensor, targets: Tensor, smoothing: float) -> Tensor:
    """Cross-entropy with label smoothing (§5.4), summed over real tokens.  [N, V], [N] -> []

    A sentence has many good translations, so certainty is never right. We ask for 1 - smoothing of
    the probability on the true token, and for the rest spread evenly over the whole vocabulary.
    """
    true_token = log_probs.gather(-1, targets[..., None])[..., 0]  # [N]
    losses = -(1 - smoothing) * true_token - smoothing * log_probs.mean(dim=-1)
    return losses.masked_fill(targets == PAD, 0).sum()


def noam_schedule(step: int, *, d_model: int, warmup_steps: int) -> float:
    """The paper's learning rate (§5.3, eq. 3): up in a line, then down like 1 / sqrt(step).

    Warm-up keeps the first steps small, while the gradients still swing wildly. Steps count from 1.
    """
    return d_model**-0.5 * min(step**-0.5, step * warmup_steps**-1.5)


def budget_schedule(progress: float, *, warmup: float, decay: float) -> float:
    """The share of the peak learning rate to use when `progress` (0 to 1) of the budget is spent.

    The paper's schedule ends with the weights still jittering, so it averages checkpoints to calm
    them (§6.1). We know how many hours or steps the run has: rise during the first `warmup` of that
    budget, hold, and fall to zero during the last `decay` of it. Both shares must be above 0.
    """
    return max(0.0, min(progress / warmup, 1.0, (1 - progress) / decay))


def bucket_width(length: int) -> int:
    """Round a length up to one of few widths: 2, 4, ... 16, 20, 24, 28, 32, 40, 48, 56, 64, ..."""
    step = max(2, 2 ** (length.bit_length() - 3))
    return math.ceil(length / step) * step


def length_buckets(lengths: Tensor, *, batch_tokens: int, seed: int) -> list[Tensor]:
    """Deal the sentence pairs into batches of similar length, in random order (§5.1).

    Random batches would be mostly filler. Here each pair goes to the bucket for its longer side,
    and a batch takes as many pairs from one bucket as fit into `batch_tokens`. So every batch costs
    about the same, and there are few shapes, which matters on Apple's GPUs: they compile each one.

    `lengths` [pairs, 2] holds source and target lengths; a batch is a tensor of indices into it.
    """
    generator = torch.Generator().manual_seed(seed)
    longer = lengths.amax(dim=1)  # [pairs]
    width_for = longer.new_tensor([bucket_width(n) for n in range(int(longer.max()) + 1)])
    widths = width_for[longer]  # [pairs], each one's bucket
    batches: list[Tensor] = []
    for width in widths.unique().tolist():
        pairs = (widths == width).nonzero()[:, 0]
        pairs = pairs[torch.randperm(len(pairs), generator=generator, device="cpu")]
        # Sort by target, then source length (the shuffle breaks ties), for still less filler.
        pairs = pairs[(lengths[pairs, 1] * width + lengths[pairs, 0]).argsort(stable=True)]
        batches += pairs.split(max(1, batch_tokens // width))
    order = torch.randperm(len(batches), generator=generator, device="cpu")
    return [batches[index] for index in order.tolist()]


def pick_device(name: str = "auto") -> torch.device:
    """The named device, or the best there is: NVIDIA's GPU (cuda), Apple's (mps), or the CPU."""
    present = dict(cuda=torch.cuda.is_available(), mps=torch.backends.mps.is_available(), cpu=True)
    if name == "auto":
        name = next(kind for kind in present if present[kind])
    if not present.get(name):
        raise ValueError(f"torch finds no {name} device here; choose from auto, cuda, mps and cpu")
    if name == "cuda":  # cuDNN's attention plans anew for every shape, and our shapes keep changing
        torch.backends.cuda.enable_cudnn_sdp(False)
    return torch.device(name)


def pick_precision(device: torch.device) -> torch.dtype:
    """The type for matrix products: 16 bits where the hardware has them, as emulation is slow."""
    if device.type == "cuda":  # small gradients vanish in fp16, so train.py scales the loss up
        native = torch.cuda.is_bf16_supported(including_emulation=False)
        return torch.bfloat16 if native else torch.float16
    features = torch.cpu.get_capabilities()
    if device.type == "cpu" and (features.get("avx512_bf16") or features.get("amx_bf16")):
        return torch.bfloat16
    return torch.float32  # also on MPS, where bf16 is reported to train no faster


# Appendix. That was all that the paper's recipe needs. The rest only makes training faster: an
# optimizer that learns more from each batch, and the same loss for less work.


def orthogonalize(x: Tensor) -> Tensor:
    """Keep the directions of some matrices, but give each direction a strength of about 1.

    A matrix's gradient is dominated by a few directions, and the paper's optimizer, Adam, mostly
    follows those. Moving as far along the faint ones learns more from each batch.

    The strengths s are the singular values. We need not find them: a Newton-Schulz step maps every
    s to a*s + b*s^3 + c*s^5 by matrix products alone. That multiplies a small s by about 3.4 and
    keeps a large one near 1, so five steps are enough.                 [matrices, rows, columns]
    """
    if x.size(1) > x.size(2):  # x @ x.mT is cheaper for a wide matrix
        return orthogonalize(x.mT).mT
    a, b, c = 3.4445, -4.775, 2.0315  # Jordan's coefficients
    x = F.normalize(x, dim=(1, 2))  # type: ignore[arg-type]  # now every s is at most 1
    for _ in range(5):
        square = x @ x.mT
        factor = square.baddbmm(square, square, beta=b, alpha=c)  # b * square + c * square @ square
        x = x.baddbmm(factor, x, beta=a)  # a * x + factor @ x, in one call
    return x


class Muon(torch.optim.Optimizer):
    """Step along a running average of the gradient, orthogonalized (Jordan et al. 2024).

    It is for the blocks' matrices; embeddings, biases and norms stay with Adam. torch's own Muon
    always computes in 16 bits, which many CPUs only emulate. This one does so only if step() is
    called inside torch.autocast.
    """

    def __init__(
        self, params: ParamsT, *, lr: float, momentum: float = 0.95, weight_decay: float = 0.0
    ) -> None:
        super().__init__(params, {"lr": lr, "momentum": momentum, "weight_decay": weight_decay})

    @torch.no_grad()
    def step(self) -> None:  # type: ignore[override]
        for group in self.param_groups:
            lr, momentum = group["lr"], group["momentum"]
            by_shape = defaultdict(list)  # a _foreach_ call below treats a whole list at once
            for matrix in group["params"]:
                if matrix.grad is not None:
                    by_shape[matrix.shape].append(matrix)
                    if matrix not in self.state:
                        self.state[matrix]["average"] = torch.zeros_like(matrix)
            for (rows, columns), matrices in by_shape.items():
                gradients = [matrix.grad for matrix in matrices]
                averages = [self.state[matrix]["average"] for matrix in matrices]
                torch._foreach_lerp_(averages, gradients, 1 - momentum)  # each running average
                directions = torch._foreach_lerp(gradients, averages, momentum)  # a little more new
                updates = orthogonalize(torch.stack(directions)).to(matrices[0]).contiguous()
                size = lr * math.sqrt(max(1, rows / columns))  # each row moves about lr
                torch._foreach_mul_(matrices, 1 - lr * group["weight_decay"])
                torch._foreach_sub_(matrices, updates.unbind(), alpha=size)


class ChunkedLoss(torch.autograd.Function):
    """smoothed_loss() straight from the decoder's output, faster and in less memory.

    The scores [N, V] are by far the largest tensor of a step, and autograd goes over them many
    times. But their gradient is simply (predicted - wanted) probabilities. So we take a few rows at
    a time, work out their loss and gradient together, and never hold all the scores.

    An autograd.Function brings its own gradient: forward() leaves it in `ctx`, and backward() hands
    it over. The second result is the loss without smoothing, for reporting.

        loss, unsmoothed = ChunkedLoss.apply(x [N, D], table [V, D], targets [N], smoothing)
    """

    @staticmethod
    def forward(
        ctx: Any, x: Tensor, table: Tensor, targets: Tensor, smoothing: float
    ) -> tuple[Tensor, Tensor]:
        loss, unsmoothed = torch.zeros((), device=x.device), torch.zeros((), device=x.device)
        x_grad, table_grad = torch.empty_like(x), torch.zeros_like(table)
        size = 256 if x.is_cpu else 4096  # a CPU is faster on small pieces; a GPU wants more work
        for start in range(0, len(x), size):
            rows = slice(start, start + size)
            log_probs = (x[rows] @ table.T).log_softmax(dim=-1, dtype=torch.float32)  # [size, V]
            loss += smoothed_loss(log_probs, targets[rows], smoothing)
            unsmoothed += F.nll_loss(log_probs, targets[rows], ignore_index=PAD, reduction="sum")
            true_token = targets[rows, None]  # [size, 1]
            # Predicted - wanted: take the even share from every token, the rest from the true one.
            error = log_probs.exp_().sub_(smoothing / len(table))
            error.scatter_(1, true_token, error.gather(1, true_token) - (1 - smoothing))
            real = true_token != PAD
            x_grad[rows] = (error @ table) * real  # the chain rule, for scores = x @ table.T
            table_grad += error.T @ (x[rows] * real)
        ctx.save_for_backward(x_grad, table_grad)
        ctx.mark_non_differentiable(unsmoothed)
        return loss, unsmoothed

    @staticmethod
    def backward(ctx: Any, *loss_grads: Tensor) -> tuple[Tensor, Tensor, None, None]:
        x_grad, table_grad = ctx.saved_tensors
        return x_grad * loss_grads[0], table_grad * loss_grads[0], None, None
