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

Part I, the paper: a whole translator, which needs nothing from the other parts
     1. Embeddings and positions    tokens become vectors
     2. Attention and masks         vectors gather from one another
     3. Attention heads             one head, a list of heads, all heads at once
     4. Blocks                      attention and feed-forward, ready to be stacked
     5. The model                   the picture above
     6. Translating                 a token at a time
     7. Learning                    the loss, a training step, the learning rate
Part II, what came after
     8. Three newer parts           rotary positions, SwiGLU, RMSNorm
     9. The cache                   work on each token only once; grouped queries
    10. The switches                the same blocks, with any of these parts
    11. Greedy and beam search      translating with the cache: faster, and better
    12. A language model            the decoder alone, as in GPT; sampling
Part III, training at full size
    13. Budget, batches and device
    14. Two speed-ups               the Muon optimizer, and the loss in chunks

To copy a section, take the imports and token ids below, and the sections that its heading names.
"§3.2" and "eq. 1" point into the paper. Where the code departs from the paper, it says why.

Shapes (these letters are sizes, not the paper's matrices Q, K and V)
    B  sentences in a batch     D  model width              V  vocabulary size
    S  source length            H  attention heads          Q  how many queries
    T  target length            E  head width, D / H        M  how many keys
    L  either length

Words
    weights    the numbers that training changes (nn.Parameter); nn.Linear holds a matrix of them
    softmax    turns any scores ("logits") into probabilities: the higher, the larger the share
    gradient   for each weight, how the error would change if it grew a little

Masks are boolean, and True means "may attend". Padding always goes on the right.
"""

import functools
import math
import warnings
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


# ##################################################################################################
# PART I. The paper
# ##################################################################################################


# ==================================================================================================
# 1. Embeddings and positions (needs no other section)
#
# A token is a piece of a word, known by its number. A learned table turns each number into a
# vector. The layers to come ignore the order of those vectors, so "dog bites man" would equal
# "man bites dog": we have to write each token's position into its vector.


def sinusoidal_positions(positions: Tensor, d_model: int) -> Tensor:
    """Describe each position by the hands of D / 2 clocks, from fast to slow (§3.5).

    A hand is the sine and cosine of its angle. With D = 4 and at position 3, the fast hand has
    turned by 3 radians and the slow one by 0.03. Fast hands tell neighbours apart, and slow ones
    the start from the end. A move of three positions turns each hand by the same angle wherever it
    starts, so a layer can learn one matrix that means "three tokens back".        [L] -> [L, D]
    """
    # Radians per position, from 1 down to about 1 / 10,000.
    speeds = 10_000 ** (-torch.arange(0, d_model, 2, device=positions.device) / d_model)  # [D/2]
    angles = positions[:, None] * speeds  # [L, 1] * [D/2] gives every product: [L, D/2]
    hands = torch.stack([angles.sin(), angles.cos()], dim=-1)  # [L, D/2, 2]
    return hands.flatten(1)[:, :d_model]  # sin, cos, sin, cos, ...; an odd D drops the last


class PlainEmbedding(nn.Module):
    """One table for both ends of the model: tokens to vectors, and vectors to scores (§3.4)."""

    def __init__(self, vocab_size: int, d_model: int, dropout: float = 0.0) -> None:
        super().__init__()
        # Entries of about 1 / sqrt(D) keep logits(), a sum of D products, near 1 at any width.
        self.table = nn.Parameter(torch.randn(vocab_size, d_model) / math.sqrt(d_model))  # [V, D]
        # In training, dropout zeroes a random share of its input, against learning by heart (§5.4).
        self.dropout = nn.Dropout(dropout)

    def look_up(self, tokens: Tensor) -> Tensor:
        """Each token's row of the table.  [B, L] -> [B, L, D]"""
        # The factor brings the entries up to about 1, or the positions would drown them out.
        return F.embedding(tokens, self.table) * math.sqrt(self.table.size(1))

    def forward(self, tokens: Tensor) -> Tensor:
        """What each token is, plus where it is.  [B, L] -> [B, L, D]"""
        x = self.look_up(tokens)
        places = torch.arange(tokens.size(1), device=tokens.device)  # 0, 1, ... L - 1
        return self.dropout(x + sinusoidal_positions(places, x.size(-1)).to(x.dtype))

    def logits(self, x: Tensor) -> Tensor:
        """Score every token by how well its row matches x.  [..., D] -> [..., V]"""
        return F.linear(x, self.table)  # x @ table.T


# ==================================================================================================
# 2. Attention and masks (needs no other section)
#
# Attention is a soft dictionary look-up. Each position asks with a query ("I am an adjective:
# where is my noun?"). Each position also offers a key ("I am a noun") and a value ("feminine,
# singular"). The answer is an average of the values, weighted by how well the keys fit the query.
# A mask says which keys each query may see.


def attention(
    query: Tensor,  # [..., Q, E]
    key: Tensor,  # [..., M, E]
    value: Tensor,  # [..., M, E]
    mask: Tensor | None = None,  # broadcasts to [..., Q, M]
) -> tuple[Tensor, Tensor]:
    """Scaled dot-product attention (§3.2.1, eq. 1).

    Returns the answers [..., Q, E], and the weights behind them [..., Q, M].
    """
    # A sum of E random products grows like sqrt(E). Unscaled, it would push the softmax to all or
    # nothing, where there is almost no gradient to learn from.
    scores = query @ key.transpose(-2, -1) / math.sqrt(query.size(-1))  # [..., Q, M]
    if mask is not None:
        _check_mask(mask, scores)  # only raises an error if its shape is wrong
        scores = scores.masked_fill(~mask, -math.inf)  # exp(-inf) = 0: no weight at all
    weights = scores.softmax(dim=-1)  # each query's weights add up to 1
    return weights @ value, weights


def padding_mask(tokens: Tensor) -> Tensor:
    """Hide the filler from every query.  [B, S] -> [B, 1, S]

    The 1 stands for all queries. Without it, torch would match sentences with queries, as it lines
    [B, S] up with the scores [B, Q, S] from the right.
    """
    return (tokens != PAD)[:, None, :]


def causal_mask(tokens: Tensor, start: int = 0) -> Tensor:
    """Hide the future, so that a position cannot read the token that it must predict (§3.2.3).

    query 0    1 0 0        Filler comes last, so this hides it from real tokens too.
    query 1    1 1 0        `start` is 0 until section 9. Each earlier token adds a column of ones.
    query 2    1 1 1        [B, T] -> [1, T, start + T]
    """
    positions = torch.arange(start + tokens.size(1), device=tokens.device)
    return (positions[start:, None] >= positions)[None]  # query i may see key j if i >= j


def _check_mask(mask: Tensor, scores: Tensor) -> None:
    """A mask of the wrong shape would often broadcast without an error, and hide the wrong keys."""
    rows, columns = torch.atleast_2d(mask).shape[-2:]
    sideways = rows > 1 and columns != scores.size(-1)  # such as [B, S, 1]
    fits = rows in (1, scores.size(-2)) and not sideways and mask.ndim <= max(3, scores.ndim)
    if mask.dtype != torch.bool or not fits:
        raise ValueError("a mask is boolean, and [Q, M], [B, Q, M] or, for padding, [B, 1, M]")


# ==================================================================================================
# 3. Attention heads (needs 2)
#
# A head learns what to ask, what to offer and what to hand over. Here are three versions, each
# mending a fault of the one before. Part I's model uses the third. All are called alike:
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


class BatchedAttention(nn.Module):
    """The same heads, all at once.

    A loop over heads makes many small matrix products, and hardware prefers a few large ones. So
    project for all heads together, and cut the result into heads along a new batch dimension.
    """

    def __init__(self, d_model: int, heads: int) -> None:
        super().__init__()
        self.d_head = d_model // heads  # E; heads must divide d_model
        self.query = nn.Linear(d_model, d_model, bias=False)
        self.key = nn.Linear(d_model, d_model, bias=False)
        self.value = nn.Linear(d_model, d_model, bias=False)
        self.output = nn.Linear(d_model, d_model, bias=False)

    def split_heads(self, x: Tensor) -> Tensor:
        """[B, L, D] -> [B, L, H, E] -> [B, H, L, E]"""
        return x.unflatten(-1, (-1, self.d_head)).transpose(-3, -2)

    def forward(
        self, x: Tensor, memory: Tensor | None = None, *, mask: Tensor | None = None
    ) -> Tensor:
        seen = x if memory is None else memory
        query = self.split_heads(self.query(x))  # [B, H, Q, E]
        key = self.split_heads(self.key(seen))  # [B, H, M, E]
        value = self.split_heads(self.value(seen))  # [B, H, M, E]
        if mask is not None and mask.ndim == x.ndim:
            mask = mask.unsqueeze(-3)  # the same for every head: [B, 1, Q, M]
        answers, _ = attention(query, key, value, mask)  # [B, H, Q, E]
        return self.output(answers.transpose(-3, -2).flatten(-2))  # join the heads: [B, Q, D]


# ==================================================================================================
# 4. Blocks (needs 1, 2, 3)
#
# Attention moves information between positions; a feed-forward layer then works on what each
# position has gathered. Neither replaces its input. Each adds a correction to it, so a token's
# vector is a running draft, and gradients have a straight road back through a deep stack.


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


class AddAndNorm(nn.Module):
    """Wrap a sublayer, attention or feed-forward: add its result to its input, and norm (§3.1).

    A layer norm gives a token's vector mean 0 and variance 1, then a learned scale and shift. The
    paper normalises the sum. By default we normalise only the sublayer's input ("pre-norm"), which
    leaves the straight road untouched and makes the start of training stabler (Xiong et al. 2020).
    """

    def __init__(
        self, sublayer: nn.Module, norm: nn.Module, *, dropout: float, pre_norm: bool
    ) -> None:
        super().__init__()
        self.sublayer = sublayer
        self.norm = norm
        self.dropout = nn.Dropout(dropout)
        self.pre_norm = pre_norm

    def forward(self, x: Tensor, *args: Any, **kwargs: Any) -> Tensor:
        """Further arguments, such as a mask, go to the sublayer.  [B, L, D] -> [B, L, D]"""
        if self.pre_norm:
            return x + self.dropout(self.sublayer(self.norm(x), *args, **kwargs))
        return self.norm(x + self.dropout(self.sublayer(x, *args, **kwargs)))


@dataclass(frozen=True, kw_only=True)
class PlainConfig:
    """A model's sizes, and its parts in those sizes. The default sizes are the paper's (table 3).

    Blocks ask the config for their parts, so that another config can give them other parts.
    """

    vocab_size: int = 37_000  # tokens in the vocabulary, shared by both languages
    d_model: int = 512  # width of a token's vector
    d_ff: int = 2048  # width inside a feed-forward layer
    heads: int = 8  # attention heads
    encoder_layers: int = 6  # blocks in the encoder
    decoder_layers: int = 6  # blocks in the decoder
    pre_norm: bool = True  # our one departure here: False puts the norms where the paper has them
    dropout: float = 0.1  # share of activations zeroed in training

    def make_embedding(self) -> PlainEmbedding:
        return PlainEmbedding(self.vocab_size, self.d_model, self.dropout)

    def make_attention(self) -> nn.Module:
        return BatchedAttention(self.d_model, self.heads)

    def make_feed_forward(self) -> nn.Module:
        return FeedForward(self.d_model, self.d_ff)

    def make_norm(self) -> nn.Module:
        return nn.LayerNorm(self.d_model)

    def add_and_norm(self, sublayer: nn.Module) -> AddAndNorm:
        return AddAndNorm(sublayer, self.make_norm(), dropout=self.dropout, pre_norm=self.pre_norm)


class EncoderBlock(nn.Module):
    """Look at the sentence, then think (§3.1).  [B, S, D] -> [B, S, D]"""

    def __init__(self, config: PlainConfig) -> None:
        super().__init__()
        self.self_attention = config.add_and_norm(config.make_attention())
        self.feed_forward = config.add_and_norm(config.make_feed_forward())

    def forward(self, x: Tensor, *, mask: Tensor | None = None, **options: Any) -> Tensor:
        """Any `options` go to the attention, should you plug in one that takes more than a mask."""
        x = self.self_attention(x, mask=mask, **options)
        return self.feed_forward(x)


class DecoderBlock(nn.Module):
    """Look at the translation so far, then at the source, then think.  [B, T, D] -> [B, T, D]"""

    def __init__(self, config: PlainConfig) -> None:
        super().__init__()
        self.self_attention = config.add_and_norm(config.make_attention())
        self.cross_attention = config.add_and_norm(config.make_attention())
        self.feed_forward = config.add_and_norm(config.make_feed_forward())

    def forward(
        self,
        x: Tensor,
        memory: Tensor,  # the encoder's output, [B, S, D]
        *,
        target_mask: Tensor,  # causal, [1, T, T]
        source_mask: Tensor,  # padding, [B, 1, S]
        **options: Any,  # for both attentions
    ) -> Tensor:
        x = self.self_attention(x, mask=target_mask, **options)
        x = self.cross_attention(x, memory, mask=source_mask, **options)
        return self.feed_forward(x)


def final_norm(config: PlainConfig) -> nn.Module:
    """Pre-norm blocks leave their sum unnormalised, so a stack of them ends in one more norm."""
    return config.make_norm() if config.pre_norm else nn.Identity()


# ==================================================================================================
# 5. The model (needs 1, 2, 3, 4)
#
# Embed, pass through the blocks, score the vocabulary. The decoder reads a "prefix", the
# translation so far, and says at each of its positions which token should follow.


class PlainTransformer(nn.Module):
    """The encoder-decoder model of the paper's figure 1."""

    def __init__(self, config: PlainConfig) -> None:
        super().__init__()
        self.config = config
        self.embedding = config.make_embedding()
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

    def decode(self, prefix: Tensor, memory: Tensor, source_mask: Tensor) -> Tensor:
        """For each position, a vector that describes the next token.  [B, T] -> [B, T, D]"""
        x, target_mask = self.embedding(prefix), causal_mask(prefix)
        for block in self.decoder:
            x = block(x, memory, target_mask=target_mask, source_mask=source_mask)
        return self.decoder_norm(x)

    def forward(self, source: Tensor, prefix: Tensor) -> Tensor:
        """Scores (logits) for the token after each position.  [B, S], [B, T] -> [B, T, V]"""
        memory, source_mask = self.encode(source)
        return self.embedding.logits(self.decode(prefix, memory, source_mask))


# ==================================================================================================
# 6. Translating (needs 1, 2, 3, 4, 5)
#
# The model eats its own output: start from BOS, pick a token, append it, and go on until EOS.


@torch.inference_mode()
def plain_search(model: PlainTransformer, source: Tensor) -> list[list[int]]:
    """Read the prefix, and append the likeliest token.  [B, S] -> token ids, without BOS and EOS"""
    _warn_of_dropout(model)  # in case model.eval() was forgotten
    memory, source_mask = model.encode(source)  # [B, S, D] and [B, 1, S]
    limits = length_limits(source)  # [B], in case EOS never comes
    prefix = source.new_full((len(source), 1), BOS)  # [B, 1], growing to [B, T]
    while not (prefix == EOS).any(dim=1).all():  # until every row has an EOS
        x = model.decode(prefix, memory, source_mask)  # [B, T, D]
        written = prefix.size(1) - 1  # BOS does not count
        token = next_log_probs(model, x, written, limits).argmax(dim=-1)  # [B]
        prefix = torch.cat([prefix, token[:, None]], dim=1)
    return [row[1 : row.index(EOS)] for row in prefix.tolist()]


def next_log_probs(model: PlainTransformer, x: Tensor, length: int, limits: Tensor) -> Tensor:
    """Log-probabilities of the token that follows `length` others, with -inf for forbidden ones.

    x is the decoder's output, of which only the last position matters.      [B, T, D] -> [B, V]
    """
    log_probs = model.embedding.logits(x[:, -1]).log_softmax(dim=-1, dtype=torch.float32)
    log_probs[:, PAD] = log_probs[:, BOS] = -math.inf
    if length == 0:  # saying nothing takes no risks, and would often get the best score
        log_probs[:, EOS] = -math.inf
    at_limit = limits <= length  # [B]
    if at_limit.any():  # for those sentences, only EOS is left
        log_probs[at_limit, :EOS] = -math.inf  # the ids below it
        log_probs[at_limit, EOS + 1 :] = -math.inf  # and those above
    return log_probs


def length_limits(source: Tensor) -> Tensor:
    """The most tokens that each translation may have.  [B, S] -> [B]

    The paper's limit, the source's length plus 50 (§6.1), is too much for a one-word source.
    """
    if EOS in (PAD, BOS):  # a search never writes those two, so it could not end
        raise ValueError("EOS needs an id of its own, other than PAD's and BOS's")
    return 2 * (source != PAD).sum(dim=1) + 10


def _warn_of_dropout(model: object) -> None:
    """A new model is in training mode, where dropout gives another translation each time."""
    parts = model.modules() if isinstance(model, nn.Module) else []
    if any(isinstance(part, nn.Dropout) and part.training and part.p for part in parts):
        warnings.warn("dropout is on, so the text will vary; call model.eval() first", stacklevel=4)


# ==================================================================================================
# 7. Learning (needs no other section)
#
# A training step measures how surprised the model is by each true next token, and nudges the
# weights to lessen that surprise. The decoder is not fed its own guesses now, but the true
# translation, one step late ("teacher forcing"). Thanks to the causal mask, one pass then asks
# every question of the sentence at once:
#
#     decoder input      [BOS]  La    casa  roja
#     should predict     La     casa  roja  [EOS]


def shift_right(target: Tensor) -> Tensor:
    """The decoder's input for a target that ends in EOS.  [B, T] -> [B, T]"""
    return F.pad(target[:, :-1], (1, 0), value=BOS)


def smoothed_loss(log_probs: Tensor, targets: Tensor, smoothing: float) -> Tensor:
    """Cross-entropy with label smoothing (§5.4), summed over real tokens.  [..., V], [...] -> []

    Cross-entropy is the surprise, -log p, at the true token. But a sentence has many good
    translations, so certainty is never right. We ask for 1 - smoothing of the probability on the
    true token, and for the rest spread evenly over the whole vocabulary.
    """
    true_token = log_probs.gather(-1, targets[..., None])[..., 0]  # its log-probability, [...]
    losses = -(1 - smoothing) * true_token - smoothing * log_probs.mean(dim=-1)
    return losses.masked_fill(targets == PAD, 0).sum()


def training_step(
    model: nn.Module, optimizer: torch.optim.Optimizer, source: Tensor, target: Tensor
) -> float:
    """Learn from one batch, [B, S] and [B, T], and return its loss per token."""
    logits = model(source, shift_right(target))  # [B, T, V]
    loss = smoothed_loss(logits.log_softmax(dim=-1), target, smoothing=0.1) / (target != PAD).sum()
    optimizer.zero_grad()  # forget the last batch's gradients
    loss.backward()  # for each weight: how would the loss change, if it grew a little?
    optimizer.step()  # move each weight the way that lowers the loss; the paper does so with Adam
    return loss.item()


def noam_schedule(step: int, *, d_model: int, warmup_steps: int) -> float:
    """How far a step moves, the "learning rate" (§5.3, eq. 3): up in a line, then 1 / sqrt(step).

    Warm-up keeps the first steps small, while the gradients still swing wildly. Steps count from 1.
    Before each training_step(), write the rate into `optimizer.param_groups[0]["lr"]`.
    """
    return d_model**-0.5 * min(step**-0.5, step * warmup_steps**-1.5)


# That is a whole translator. `python extras/minimal.py` trains one, with only the code above.


# ##################################################################################################
# PART II. What came after
#
# Each idea here removes one cost of Part I; only beam search is in the paper too.
# There are two more letters for shapes:
#     G  key/value heads          K  translations that a search tries for each sentence
# ##################################################################################################


# ==================================================================================================
# 8. Three newer parts (needs no other section)
#
# Llama and most open language models since use these for the sinusoids, the feed-forward layer
# and the layer norm. The last needs no code of ours. Layer norm spends work on a mean and a shift
# that are not missed, since it is the steady size that helps. So nn.RMSNorm (Zhang and Sennrich
# 2019) only divides by the root of the mean square, and scales.


def rotate(x: Tensor, *, start: int = 0, base: float = 10_000) -> Tensor:
    """Rotary positions (Su et al. 2021), for queries or keys at positions start, start + 1, ...

    Sinusoids mix where a token is with what it is, and every layer must learn to get distances out
    of the mixture. So add nothing to the embedding. Take each query and key as E / 2 clock hands,
    and turn them by the token's position. A dot product sees only the angle between two hands, so
    position counts only as distance.                                  [..., L, E] -> [..., L, E]
    """
    across, up = x.chunk(2, dim=-1)  # the tips of the hands, [..., L, E/2]
    speeds = base ** (-torch.arange(0, x.size(-1), 2, device=x.device) / x.size(-1))  # [E/2]
    angles = torch.arange(start, start + x.size(-2), device=x.device)[:, None] * speeds  # [L, E/2]
    cos, sin = angles.cos().to(x.dtype), angles.sin().to(x.dtype)
    return torch.cat([across * cos - up * sin, across * sin + up * cos], dim=-1)


class SwiGLU(nn.Module):
    """A feed-forward layer in which one projection opens a gate for another (Shazeer 2020).

    A ReLU's detector can only switch itself off. In a product, one feature can turn another up or
    down. SiLU is a ReLU with a rounded corner. There are three matrices, so two thirds of d_ff
    gives the same size.                                                   [B, L, D] -> [B, L, D]
    """

    def __init__(self, d_model: int, d_ff: int) -> None:
        super().__init__()
        self.gate = nn.Linear(d_model, d_ff, bias=False)
        self.hidden = nn.Linear(d_model, d_ff, bias=False)
        self.output = nn.Linear(d_ff, d_model, bias=False)

    def forward(self, x: Tensor) -> Tensor:
        return self.output(F.silu(self.gate(x)) * self.hidden(x))


# ==================================================================================================
# 9. The cache (needs 8)
#
# plain_search() rereads its prefix at every step: 1 + 2 + ... + T positions, to write T tokens.
# But the causal mask hides a new token from the earlier ones, so their keys and values never
# change. Keep them, and a step has one token to work on. Old queries are not needed again.


class KVCache:
    """The keys and values that one batch of translations has computed so far.

    The caller owns the cache and passes it in, so one model can serve many translations at once.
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
    """BatchedAttention as it is run today: the same four matrices, and three options.

    `cache`        keeps the keys and values of earlier calls.
    `kv_heads`     lets each group of query heads share one key/value head, which shrinks the cache
                   by the group's size: grouped-query attention (Ainslie et al. 2023).
    `rotary_base`  turns the queries and keys of self-attention with rotate().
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

    def forward(
        self,
        x: Tensor,
        memory: Tensor | None = None,
        *,
        mask: Tensor | None = None,
        cache: "KVCache | None" = None,
    ) -> Tensor:
        query, key, value, mask = self.attention_inputs(x, memory, mask, cache)
        # This is attention() of section 2 as one call, which most devices run as one fast kernel.
        answers = F.scaled_dot_product_attention(query, key, value, mask)  # [B, H, Q, E]
        return self.output(answers.transpose(-3, -2).reshape(x.shape))  # join the heads: [B, Q, D]

    def attention_inputs(
        self, x: Tensor, memory: Tensor | None, mask: Tensor | None, cache: "KVCache | None"
    ) -> tuple[Tensor, Tensor, Tensor, Tensor | None]:
        """Queries, keys, values and mask. A variant overrides this, and weights() shows it too."""
        query, key, value = self.project(x, memory, cache)
        if mask is not None:
            mask = self.mask_for_heads(mask, query)
            if mask.size(-2) > 1 and mask.size(-1) != key.size(-2):
                raise ValueError("a mask needs a column for each key; padding is [B, 1, M]")
        return query, key, value, mask

    def project(
        self, x: Tensor, memory: Tensor | None, cache: "KVCache | None"
    ) -> tuple[Tensor, Tensor, Tensor]:
        """Queries [B, H, Q, E], and keys and values [B, H, M, E]."""
        if memory is None:
            query, key, value = self._project_self(x, cache)
        else:
            query, key, value = self._project_cross(x, memory, cache)
        if self.group_size > 1:  # lend each key/value head to its whole group: G -> H
            key = key.repeat_interleave(self.group_size, dim=-3)
            value = value.repeat_interleave(self.group_size, dim=-3)
        return query, key, value

    def _project_self(self, x: Tensor, cache: "KVCache | None") -> tuple[Tensor, Tensor, Tensor]:
        """With a cache, x holds just the new tokens, and they see the earlier ones too."""
        query = self.split_heads(self.query(x))
        key, value = self.keys_and_values(x)
        if self.rotary_base:  # x starts where this layer's cached keys end
            start = cache.prefix[self][0].size(-2) if cache and self in cache.prefix else 0
            query = rotate(query, start=start, base=self.rotary_base)
            key = rotate(key, start=start, base=self.rotary_base)
        if cache:
            key, value = cache.extend(self, key, value)
        return query, key, value

    def _project_cross(
        self, x: Tensor, memory: Tensor, cache: "KVCache | None"
    ) -> tuple[Tensor, Tensor, Tensor]:
        """The source never changes, so with a cache its keys and values are made only once."""
        if not cache:
            return self.split_heads(self.query(x)), *self.keys_and_values(memory)
        if self not in cache.memory:
            cache.memory[self] = self.keys_and_values(memory)
        # A search that tries K translations of each source (section 11) gives x as [B * K, T, D].
        # Taken as K * T queries, they share their source's keys; forward() restores x's shape.
        query = self.query(x).reshape(*memory.shape[:-2], -1, x.size(-1))  # [B, K * T, D]
        return self.split_heads(query), *cache.memory[self]

    def keys_and_values(self, seen: Tensor) -> tuple[Tensor, Tensor]:
        """[B, M, D] -> two of [B, G, M, E]"""
        return self.split_heads(self.key(seen)), self.split_heads(self.value(seen))

    def split_heads(self, x: Tensor) -> Tensor:
        """[B, L, H * E] -> [B, H, L, E], and likewise with G for H."""
        return x.unflatten(-1, (-1, self.d_head)).transpose(-3, -2)

    def mask_for_heads(self, mask: Tensor, query: Tensor) -> Tensor:
        """All heads share a mask [B, Q, M]. One of [B, H, Q, M] gives each head its own.

        A mask of floats is a bias, added to the scores. 0 and -inf work; 1 and 0 would leak.
        """
        is_bias = mask.is_floating_point() and (mask.min(), mask.max()) != (0, 1)
        lacks_rows = mask.ndim == 2 and len(mask) not in (1, query.size(-2))
        fits = not lacks_rows and mask.ndim <= max(3, query.ndim)
        if not (mask.dtype == torch.bool or is_bias) or not fits:
            shapes = "[Q, M], [B, Q, M], [B, H, Q, M] or, for padding, [B, 1, M]"
            raise ValueError(f"a mask is boolean, or a bias of floats, and {shapes}")
        return mask[:, None] if mask.ndim == 3 and query.ndim > 3 else torch.atleast_2d(mask)

    def weights(
        self, x: Tensor, memory: Tensor | None = None, *, mask: Tensor | None = None
    ) -> Tensor:
        """Where each head looks, [B, H, Q, M]. Plots need this, and the fast kernel hides it."""
        query, key, _, mask = self.attention_inputs(x, memory, mask, cache=None)
        value = torch.eye(key.size(-2)).to(key)  # with the identity matrix for values ...
        return F.scaled_dot_product_attention(query, key, value, mask)  # weights @ value = weights


# ==================================================================================================
# 10. The switches (needs 1, 2, 3, 4, 8, 9)
#
# A copy of the model for every new part would soon be many models. But the blocks get their parts
# from the config, so another config is all it takes. Each of its fields is a flag of train.py.
#
#     Part I's PlainConfig makes    PlainEmbedding    BatchedAttention      AddAndNorm
#     this Config makes             TokenEmbedding    MultiHeadAttention    Residual


class TokenEmbedding(PlainEmbedding):
    """Rotary positions need an embedding without sinusoids, and the cache one that starts late."""

    def __init__(
        self, vocab_size: int, d_model: int, dropout: float = 0.0, positions: str = "sinusoidal"
    ) -> None:
        super().__init__(vocab_size, d_model, dropout)
        if positions not in ("sinusoidal", "rotary", "none"):
            raise ValueError(f"TokenEmbedding does not know {positions} positions")
        self.sinusoids = positions == "sinusoidal"

    def forward(self, tokens: Tensor, start: int = 0) -> Tensor:
        """`start` is the first token's position.  [B, L] -> [B, L, D]"""
        x = self.look_up(tokens)
        if self.sinusoids:
            places = torch.arange(start, start + tokens.size(1), device=tokens.device)
            x = x + sinusoidal_positions(places, x.size(-1)).to(x.dtype)
        return self.dropout(x)


class Residual(AddAndNorm):
    """The same, for a caller who writes cache=None although the simple heads take no cache."""

    def __init__(self, sublayer: nn.Module, config: PlainConfig) -> None:
        norm = config.make_norm()
        super().__init__(sublayer, norm, dropout=config.dropout, pre_norm=config.pre_norm)

    def forward(self, x: Tensor, *args: Any, **kwargs: Any) -> Tensor:
        if kwargs.get("cache") is None:
            kwargs.pop("cache", None)
        return super().forward(x, *args, **kwargs)


@dataclass(frozen=True, kw_only=True)
class Config(PlainConfig):
    """The sizes, and a choice of parts. The defaults compute what Part I computes."""

    kv_heads: int = 0  # key/value heads; 0 gives every head its own
    attention: Literal["single", "per-head", "batched"] = "batched"
    positions: Literal["sinusoidal", "rotary", "none"] = "sinusoidal"
    norm: Literal["layer", "rms"] = "layer"
    feed_forward: Literal["relu", "swiglu"] = "relu"
    rotary_base: float = 10_000  # see rotate()

    def make_embedding(self) -> TokenEmbedding:
        # Only sinusoids are added to the embedding. Other positions act inside attention.
        added = "sinusoidal" if self.positions == "sinusoidal" else "none"
        return TokenEmbedding(self.vocab_size, self.d_model, self.dropout, added)

    # The next three hand over to the functions of the same names, below this class.
    def make_attention(self) -> nn.Module:
        return make_attention(self)

    def make_feed_forward(self) -> nn.Module:
        return make_feed_forward(self)

    def make_norm(self) -> nn.Module:
        return make_norm(self)

    def add_and_norm(self, sublayer: nn.Module) -> AddAndNorm:
        return Residual(sublayer, self)

    def __post_init__(self) -> None:
        for field in fields(Config):
            if (values := get_args(field.type)) and getattr(self, field.name) not in values:
                raise ValueError(f"{field.name} must be one of {', '.join(values)}")
        if self.attention != "batched" and self.positions not in ("sinusoidal", "none"):
            raise ValueError(f"{self.positions} positions need batched attention")
        if self.attention != "batched" and self.kv_heads:
            raise ValueError("kv_heads need batched attention")
        if self.positions == "rotary" and self.d_model // self.heads % 2:
            raise ValueError("rotary positions need an even head width, d_model / heads")


def make_attention(config: Config) -> nn.Module:
    sizes = config.d_model, config.heads, config.kv_heads
    match config.attention, config.positions:
        case "single", _:
            return SingleHeadAttention(config.d_model)
        case "per-head", _:
            return PerHeadAttention(config.d_model, config.heads)
        case "batched", "sinusoidal" | "none":
            return MultiHeadAttention(*sizes)
        case "batched", "rotary":
            return MultiHeadAttention(*sizes, rotary_base=config.rotary_base)
    raise ValueError(f"make_attention() has no case for {config.attention}, {config.positions}")


def make_feed_forward(c: Config) -> nn.Module:
    return {"relu": FeedForward, "swiglu": SwiGLU}[c.feed_forward](c.d_model, c.d_ff)


def make_norm(config: Config) -> nn.Module:
    return {"layer": nn.LayerNorm, "rms": nn.RMSNorm}[config.norm](config.d_model, eps=1e-5)


# ==================================================================================================
# 11. Greedy and beam search (needs 1, 2, 3, 4, 5, 6, 8, 9, 10)
#
# plain_search() is slow, and it cannot take back a bad choice. Greedy search mends the first, and
# beam search both. Like it, they take a source [B, S] and return token ids without BOS and EOS.


class Transformer(PlainTransformer):
    """The model that train.py trains: Part I's, with a decoder that can go on where it stopped."""

    config: Config

    def decode(
        self, prefix: Tensor, memory: Tensor, source_mask: Tensor, cache: KVCache | None = None
    ) -> Tensor:
        """With a cache, pass only the tokens that it has not seen yet.  [B, T] -> [B, T, D]"""
        if not cache:
            return super().decode(prefix, memory, source_mask)
        x, target_mask = self.embedding(prefix, cache.length), causal_mask(prefix, cache.length)
        for block in self.decoder:  # a block hands `cache` on to its attentions, among its options
            x = block(x, memory, target_mask=target_mask, source_mask=source_mask, cache=cache)
        cache.length += prefix.size(1)
        return self.decoder_norm(x)


def _can_cache(model: PlainTransformer) -> bool:
    """Only MultiHeadAttention takes a cache, and a PlainConfig has no switch that asks for it."""
    return getattr(model.config, "attention", None) == "batched"


uncached_search = plain_search  # what is left to a model that cannot cache


@torch.inference_mode()
def greedy_search(model: Transformer, source: Tensor) -> list[list[int]]:
    """The translations of plain_search(), without its two kinds of waste.

    With the cache, a step decodes only the newest token. And a sentence leaves the batch when it
    ends, instead of waiting for the longest.
    """
    if not _can_cache(model):
        return uncached_search(model, source)
    _warn_of_dropout(model)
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


@torch.inference_mode()
def beam_search(
    model: Transformer, source: Tensor, *, beam: int = 4, alpha: float = 0.6
) -> list[list[int]]:
    """Keep the K likeliest prefixes ("beams") of each sentence, not just one (§6.1).

    Greedy search cannot take back "El" when the noun turns out to be "casa". Here "La" is still in
    the running, and overtakes it. A beam's score is the sum of its tokens' log-probabilities:

        step 1    El -0.6    La -0.9
        step 2    La casa -1.0    El hogar -2.1    (El casa -4.6 and all the others drop out)
    """
    _warn_of_dropout(model)
    beams = _Beams(model, source)  # their tokens, [B, K, T], and their scores, [B, K]
    while len(beams.sentences):  # those whose best translation is not yet certain
        # Extend every beam by every token, and keep the K best of each sentence's K * V candidates.
        log_probs = beams.predict()  # [B, K, V]
        vocab_size = log_probs.size(-1)
        candidates = log_probs.add_(beams.scores[:, :, None]).flatten(1)  # [B, K * V]
        scores, choices = candidates.topk(min(beam, candidates.size(1)))  # [B, K]
        # Candidate k * V + v is beam k, followed by token v.
        beams.grow(parents=choices // vocab_size, tokens=choices % vocab_size, scores=scores)
        beams.retire_finished(alpha)  # those that end in EOS; a higher alpha favours long ones
        beams.drop_decided_sentences(alpha)
    return beams.results


def length_penalty(length: Tensor | int, alpha: float) -> Tensor | float:
    """Every token lowers a sentence's log-probability, so short ones would win too often.

    Log-probabilities are negative, so dividing by this lifts the longer ones (§6.1, from Wu et al.
    2016). alpha is 0 for no help, or more.
    """
    return ((5 + length) / 6) ** alpha


class _Beams:
    """What beam_search() keeps track of. B shrinks as sentences are decided; K is 1 at first."""

    def __init__(self, model: Transformer, source: Tensor) -> None:
        self.model, self.cache = model, KVCache()
        self.memory, self.source_mask = model.encode(source)
        self.limits = length_limits(source)  # [B]
        self.sentences = torch.arange(len(source), device=source.device)  # [B], rows of `source`
        self.prefixes = source.new_full((len(source), 1, 1), BOS)  # [B, K, T]
        self.scores = torch.zeros(len(source), 1, device=source.device)  # [B, K]
        self.rows = self.sentences[:, None]  # [B, K], each beam's row in the cache
        self.results: list[list[int]] = [[] for _ in source]  # the best finished translations
        self.best = torch.full((len(source),), -math.inf, device=source.device)  # [B], their scores

    def predict(self) -> Tensor:
        """Log-probabilities of each beam's next token, [B, K, V]."""
        _, width, length = self.prefixes.shape
        prefixes = self.prefixes.flatten(0, 1)  # to the model, a batch of B * K translations
        if _can_cache(self.model):
            self.cache.select_prefixes(self.rows.flatten())
            x = self.model.decode(prefixes[:, -1:], self.memory, self.source_mask, self.cache)
        else:  # reread every beam, each beside its own copy of the source
            memory = self.memory.repeat_interleave(width, dim=0)
            x = self.model.decode(prefixes, memory, self.source_mask.repeat_interleave(width, 0))
        log_probs = next_log_probs(self.model, x, length - 1, self.limits.repeat_interleave(width))
        return log_probs.unflatten(0, (-1, width))

    def grow(self, *, parents: Tensor, tokens: Tensor, scores: Tensor) -> None:
        """Each new beam inherits its parent's tokens now, and its row of the cache in predict().

        All three are [B, K]. With K = 2, parents [[1, 1], [0, 1]] are the rows [[1, 1], [2, 3]].
        """
        count, width, _ = self.prefixes.shape
        first_rows = width * torch.arange(count, device=parents.device)  # [B], those of beam 0
        self.rows = first_rows[:, None] + parents
        inherited = self.prefixes.flatten(0, 1)[self.rows]  # [B, K, T]
        self.prefixes, self.scores = torch.cat([inherited, tokens[:, :, None]], dim=-1), scores

    def retire_finished(self, alpha: float) -> None:
        """A beam that ends in EOS is a translation. Keep it if it is the best yet, and stop it."""
        ended = self.prefixes[:, :, -1] == EOS  # [B, K]
        penalty = length_penalty(self.prefixes.size(-1) - 1, alpha)  # EOS counts; BOS does not
        top, which = (self.scores.masked_fill(~ended, -math.inf) / penalty).max(dim=1)  # [B]
        for row in (top > self.best).nonzero()[:, 0].tolist():
            self.results[int(self.sentences[row])] = self.prefixes[row, which[row], 1:-1].tolist()
        self.best = torch.maximum(self.best, top)
        self.scores = self.scores.masked_fill(ended, -math.inf)

    def drop_decided_sentences(self, alpha: float) -> None:
        """Scores only fall. So a sentence is decided when no beam could win even at full length."""
        hope = self.scores.amax(dim=1) / length_penalty(self.limits + 1, alpha)  # [B]
        keep = (hope > self.best).nonzero()[:, 0]
        if len(keep) < len(self.sentences):
            self.sentences, self.limits = self.sentences[keep], self.limits[keep]
            self.prefixes, self.rows = self.prefixes[keep], self.rows[keep]
            self.scores, self.best = self.scores[keep], self.best[keep]
            self.memory, self.source_mask = self.memory[keep], self.source_mask[keep]
            self.cache.select_sources(keep)


# ==================================================================================================
# 12. A language model (needs 1, 2, 3, 4; with a Config, and so with a cache, also 8, 9, 10)
#
# A translator learns only from pairs of sentences, which are scarce. Leave out the source, and
# any text is an example: each token is to be predicted from those before it. That is GPT.


class DecoderOnlyTransformer(nn.Module):
    """A decoder block without cross-attention is just an encoder block under a causal mask."""

    def __init__(self, config: PlainConfig) -> None:
        super().__init__()
        self.config = config
        self.embedding = config.make_embedding()
        self.blocks = nn.ModuleList(EncoderBlock(config) for _ in range(config.decoder_layers))
        self.norm = final_norm(config)

    def forward(self, tokens: Tensor, cache: "KVCache | None" = None) -> Tensor:
        """Scores for the token after each position.  [B, T] -> [B, T, V]"""
        if not cache:
            x, mask = self.embedding(tokens), causal_mask(tokens)
            for block in self.blocks:
                x = block(x, mask=mask)
        else:  # `tokens` are only those that the cache has not seen yet
            x, mask = self.embedding(tokens, cache.length), causal_mask(tokens, cache.length)
            for block in self.blocks:
                x = block(x, mask=mask, cache=cache)
            cache.length += tokens.size(1)
        return self.embedding.logits(self.norm(x))


def _draw(logits: Tensor, *, temperature: float, top_k: int, top_p: float) -> Tensor:
    """Pick each text's next token.  [B, V] -> [B]

    The likeliest token every time makes a text go in circles, so draw lots by the probabilities.
    But thousands of absurd tokens hold some probability between them, so cut off that tail first.
    """
    if not temperature:
        return logits.argmax(dim=-1)
    logits, tokens = logits.topk(min(top_k, logits.size(1)) or logits.size(1))  # best first
    probs = (logits.float() / temperature).softmax(dim=-1)
    ahead = probs.cumsum(dim=-1) - probs  # what the likelier tokens hold between them
    drawn = probs.masked_fill(ahead > top_p, 0).multinomial(1)  # [B, 1], places in the ranking
    return tokens.gather(1, drawn)[:, 0]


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
    context: int = 0,  # read only so many of the latest tokens: the training length; 0 for all
) -> list[list[int]]:
    """Continue each prompt: score the next token, draw one, append it. Returns the new tokens.

    Prompts of unequal length need no filler. All start at the shortest one's end, and a longer
    one ignores what is drawn for it until its own tokens have run out.
    """
    _check_request(model, prompts, temperature, top_k, top_p, max_new_tokens, context)
    cache = KVCache() if getattr(model.config, "attention", None) == "batched" else None
    results: list[list[int]] = [[] for _ in prompts]
    while not all(end in result or len(result) >= max_new_tokens for result in results):
        texts = [prompt + result for prompt, result in zip(prompts, results, strict=True)]
        length = min(map(len, texts))
        logits = _next_logits(model, [text[:length] for text in texts], cache, context)
        tokens = _draw(logits, temperature=temperature, top_k=top_k, top_p=top_p)
        for text, result, token in zip(texts, results, tokens.tolist(), strict=True):
            if len(text) == length:
                result.append(token)
    return [list(takewhile(lambda t: t != end, result[:max_new_tokens])) for result in results]


def _next_logits(
    model: DecoderOnlyTransformer, texts: list[list[int]], cache: "KVCache | None", context: int
) -> Tensor:
    """Scores for the token after each of some equally long texts, [B, V]."""
    start = cache.length if cache else 0
    if 0 < context < len(texts[0]):
        # A model fails at lengths that it never trained on, so the oldest tokens must go. They
        # helped to make every cached key, so the cache goes too.
        start, cache = -context, None
    unread = torch.tensor([text[start:] for text in texts], device=model.embedding.table.device)
    return model(unread, cache)[:, -1]


def _check_request(model: DecoderOnlyTransformer, prompts: list[list[int]], *limits: float) -> None:
    if not all(prompts) or min(limits) < 0:
        raise ValueError("every prompt needs a token, and no setting may be negative")
    if model.training and model.config.dropout:
        warnings.warn("dropout is on, so the text will vary; call model.eval() first", stacklevel=4)


# ##################################################################################################
# PART III. Training at full size
#
# training_step() is enough for a toy. A night on a million sentence pairs should waste none of its
# hours. train.py has the loop; here are its parts. N is the number of tokens in a batch, B * T.
# ##################################################################################################


# ==================================================================================================
# 13. Budget, batches and device (needs no other section)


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
    kind = next(kind for kind in present if present[kind]) if name == "auto" else name
    if not present.get(kind):
        raise ValueError(f"torch finds no {kind} device here; choose from auto, cuda, mps and cpu")
    if kind == "cuda" and (fault := _cuda_fault()):
        if name == "cuda":
            raise ValueError(fault)
        _warn_once(f"using the CPU, since {fault}")
        return torch.device("cpu")
    if kind == "cuda":  # cuDNN's attention plans anew for every shape, and our shapes keep changing
        torch.backends.cuda.enable_cudnn_sdp(False)
    return torch.device(kind)


def _cuda_fault() -> str:
    """torch calls a card available even if it has no code for it. Only trying it will tell."""
    try:
        if torch.backends.cuda.is_built():
            torch.ones(1, device="cuda").add(1).item()
    except RuntimeError as error:
        cause = str(error).partition("\n")[0]
        advice = "an older card (GTX 10xx, P100, V100) needs torch 2.14 built for CUDA 12.6"
        return f"torch cannot compute on this GPU ({cause}); {advice}"
    return ""


@functools.cache  # a run asks for its device several times
def _warn_once(message: str) -> None:
    warnings.warn(message, stacklevel=3)


def pick_precision(device: torch.device) -> torch.dtype:
    """The type for matrix products: 16 bits where the hardware has them, as emulation is slow."""
    if device.type == "cuda":  # small gradients vanish in fp16, so train.py scales the loss up
        native = torch.cuda.is_bf16_supported(including_emulation=False)
        return torch.bfloat16 if native else torch.float16
    features = torch.cpu.get_capabilities()
    if device.type == "cpu" and (features.get("avx512_bf16") or features.get("amx_bf16")):
        return torch.bfloat16
    return torch.float32  # also on MPS, where bf16 is reported to train no faster


# ==================================================================================================
# 14. Two speed-ups (needs 7)
#
# An optimizer that learns more from each batch, and the same loss for less work.


def orthogonalize(x: Tensor) -> Tensor:
    """Keep the directions of some matrices, but give each direction a strength of about 1.

    A matrix stretches its input more in some directions than in others. In a gradient a few of
    them dominate, and the paper's optimizer, Adam, mostly follows those. Moving as far along the
    faint ones learns more from each batch.

    The strengths s are called singular values. We need not find them: a Newton-Schulz step maps
    every s to a*s + b*s^3 + c*s^5 by matrix products alone. That multiplies a small s by about 3.4
    and keeps a large one near 1, so five steps are enough.             [matrices, rows, columns]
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

        average   = momentum * average + (1 - momentum) * gradient
        direction = momentum * average + (1 - momentum) * gradient    (the newest counts twice)
        matrix    = (1 - lr * weight_decay) * matrix - lr * orthogonalize(direction)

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
            for matrices in _by_shape(group["params"]):
                directions = self._directions(matrices, group["momentum"])
                self._move(matrices, orthogonalize(directions), group["lr"], group["weight_decay"])

    def _directions(self, matrices: list[Any], momentum: float) -> Tensor:
        """The first two equations. A _foreach_ call does its work on a whole list of tensors."""
        for matrix in matrices:
            if matrix not in self.state:
                self.state[matrix]["average"] = torch.zeros_like(matrix)
        gradients = [matrix.grad for matrix in matrices]
        averages = [self.state[matrix]["average"] for matrix in matrices]
        torch._foreach_lerp_(averages, gradients, 1 - momentum)  # lerp(a, b, t) = a + t * (b - a)
        return torch.stack(torch._foreach_lerp(gradients, averages, momentum))

    def _move(self, matrices: list[Tensor], updates: Tensor, lr: float, decay: float) -> None:
        """The third equation, with a longer step for a tall matrix: each row moves about lr."""
        rows, columns = matrices[0].shape
        size = lr * math.sqrt(max(1, rows / columns))
        torch._foreach_mul_(matrices, 1 - lr * decay)
        torch._foreach_sub_(matrices, updates.to(matrices[0]).contiguous().unbind(), alpha=size)


def _by_shape(matrices: list[Tensor]) -> list[list[Tensor]]:
    """Those that have a gradient, in groups of one shape: a group can be stacked, for speed."""
    groups = defaultdict(list)
    for matrix in matrices:
        if matrix.grad is not None:
            groups[matrix.shape].append(matrix)
    return list(groups.values())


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
