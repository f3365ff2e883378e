"""The textbook rival: torch.nn.Transformer with AdamW, trained by train.py's own loop.

    python extras/baseline.py --preset tiny --minutes 10 --lr 3e-3 --warmup 0.15 --out runs/rival

It takes train.py's flags, and gets the same size, embeddings, batches, schedule and beam search.
Its model.pt is for the final score only: translate.py does not read it.
"""

import sys
import warnings
from dataclasses import replace
from pathlib import Path
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn

sys.path.insert(0, str(Path(__file__).resolve().parents[1]))
import train
from transformer import PAD, Config, TokenEmbedding, Transformer, causal_mask, shift_right
from transformer_translator.scoring import Scorer
from transformer_translator.settings import Settings
from transformer_translator.translator import Translator

PAPERS_PARTS: dict[str, Any] = dict(
    attention="batched", positions="sinusoidal", norm="layer", feed_forward="relu"
)


class Baseline(nn.Module):
    def __init__(self, config: Config) -> None:
        super().__init__()
        self.config = c = config
        self.embedding = TokenEmbedding(c.vocab_size, c.d_model, c.dropout)
        sizes = c.d_model, c.heads, c.encoder_layers, c.decoder_layers, c.d_ff, c.dropout
        with warnings.catch_warnings(action="ignore"):  # about a fast path for inference
            self.stack = nn.Transformer(*sizes, batch_first=True, norm_first=True)

    def forward(self, source: Tensor, prefix: Tensor) -> Tensor:
        x = self.stack(
            self.embedding(source),
            self.embedding(prefix),
            tgt_mask=~causal_mask(prefix)[0],
            tgt_is_causal=True,
            src_key_padding_mask=source == PAD,
            memory_key_padding_mask=source == PAD,
        )
        return self.embedding.logits(x)

    def converted(self) -> Transformer:
        """The same function in our layers, sharing the weights, so that it can use our cache."""
        model: Any = Transformer(replace(self.config, pre_norm=True, kv_heads=0))
        encoder, decoder = self.stack.encoder, self.stack.decoder
        model.embedding = self.embedding
        model.encoder_norm, model.decoder_norm = encoder.norm, decoder.norm
        blocks, layers = [*model.encoder, *model.decoder], [*encoder.layers, *decoder.layers]
        for block, layer in zip(blocks, layers, strict=True):
            *attentions, feed_forward = (residual.sublayer for residual in block.children())
            feed_forward.hidden, feed_forward.output = layer.linear1, layer.linear2
            for number, residual in enumerate(block.children(), 1):
                residual.norm = getattr(layer, f"norm{number}")
            for ours, name in zip(attentions, ["self_attn", "multihead_attn"], strict=False):
                theirs = getattr(layer, name)
                ours.output = theirs.out_proj
                parts = theirs.in_proj_weight.chunk(3), theirs.in_proj_bias.chunk(3)
                for linear, w, b in zip([ours.query, ours.key, ours.value], *parts, strict=True):
                    linear.weight, linear.bias = nn.Parameter(w), nn.Parameter(b)
        return model


class BaselineScorer(Scorer):
    @torch.no_grad()
    def translator(self, model: Any) -> Translator:
        return super().translator(model.converted())


class BaselineRun(train.Run):
    def __init__(self, settings: Settings) -> None:
        super().__init__(replace(settings, optimizer="adam", **PAPERS_PARTS))
        self.scorer = BaselineScorer(self)

    def make_model(self, config: Config) -> Any:
        return Baseline(config)

    def loss(self, model: Any, source: Tensor, target: Tensor) -> tuple[Tensor, Tensor]:
        if not isinstance(model, Baseline):  # an evaluation, of the converted model
            return super().loss(model, source, target)
        loss = F.cross_entropy(
            model(source, shift_right(target)).flatten(0, 1),
            target.flatten(),
            ignore_index=PAD,
            reduction="sum",
            label_smoothing=self.settings.label_smoothing,
        )
        return loss, loss.detach()  # a second pass, for an unsmoothed figure, would slow it down


if __name__ == "__main__":
    train.main(BaselineRun)
