"""Translate one sentence, and keep what the model did on the way. For explain, plot and demo."""

from dataclasses import dataclass, field
from functools import partial
from typing import Any

import torch
from tokenizers import Tokenizer, decoders
from torch import Tensor

from transformer import EOS, PerHeadAttention, attention, shift_right
from transformer_translator.commands import UserError
from transformer_translator.pasted_text import MAX_LINE, visible
from transformer_translator.stand_ins import Kept
from transformer_translator.translator import BEAM, Translator


@dataclass
class Recording:
    sentence: str  # as the model was given it
    is_whole: bool  # False if the text went on after this sentence
    source: list[int]  # both end in EOS
    target: list[int]
    probabilities: Tensor  # [T, V], of the token at each place in the target
    attention: dict[str, Tensor]  # "encoder", "decoder" and "cross": each [layers, H, Q, M]
    kept: Kept = field(default_factory=dict)  # what the sentence's stand-ins stand for

    def alignment_layer(self) -> int:
        """The decoder layer whose cross-attention says most about which word became which.

        In some layers every token looks at the same place, or everywhere. We want each to look at
        one place, and each at another: the rows that differ most from their average.
        """
        weights = self.attention["cross"].mean(dim=1)  # [layers, T, S]
        return int(weights.var(dim=1).sum(dim=1).argmax())


def weights_of(layer: Any, x: Tensor, memory: Tensor | None = None, *, mask: Tensor) -> Tensor:
    """Where the heads of any of the three attentions look: [B, H, Q, M]."""
    if hasattr(layer, "weights"):
        return layer.weights(x, memory, mask=mask)
    heads: Any = layer.heads if isinstance(layer, PerHeadAttention) else [layer]
    seen = x if memory is None else memory
    return torch.stack([attention(h.query(x), h.key(seen), seen, mask)[1] for h in heads], dim=1)


@torch.inference_mode()
def record(translator: Translator, text: str, to: str | None = None, beam: int = BEAM) -> Recording:
    """Record the first piece that translate.py would cut from the text, in the attempt it takes."""
    if len(text) > MAX_LINE:
        raise UserError(f"the text has over {MAX_LINE:,} characters; give one sentence")
    model, habits = translator.model, translator.habits[translator.reads(to)]
    pieces = (
        piece for piece, is_language in translator.split(visible(text), habits) if is_language
    )
    if not (first := next(pieces, "")):
        raise UserError("there are no words to translate; give a sentence")
    translate = partial(translator.translate_sentences, to=to, beam=beam)
    _, _, sentence, kept = translator.attempts([first], habits, translate)[0]
    source = translator.pad([translator.encode(sentence, to)])
    target = translator.pad([[*translator.search(source, beam)[0], EOS]])

    # Run the finished translation through again. A hook sees what each attention layer is called
    # with, and asks it for the weights of that same call.
    seen: dict[str, list[Tensor]] = {"encoder": [], "decoder": [], "cross": []}

    def keep(kind: str, layer: Any, args: Any, kwargs: Any) -> None:
        seen[kind].append(weights_of(layer, *args, mask=kwargs["mask"])[0].cpu())

    hooks = []
    for name, layer in model.named_modules():
        if name.endswith("attention.sublayer"):
            kind = "cross" if "cross" in name else name.split(".")[0]
            hooks.append(layer.register_forward_pre_hook(partial(keep, kind), with_kwargs=True))
    try:
        probabilities = model(source, shift_right(target))[0].softmax(dim=-1).cpu()
    finally:
        for hook in hooks:
            hook.remove()
    weights = {kind: torch.stack(layers) for kind, layers in seen.items()}
    ids = source[0].tolist(), target[0].tolist()
    return Recording(sentence, next(pieces, None) is None, *ids, probabilities, weights, kept)


def spell(tokenizer: Tokenizer, ids: list[int]) -> str:
    """These tokens as text, spaces and all. Part of a character comes out as U+FFFD."""
    return decoders.ByteLevel().decode([tokenizer.id_to_token(token) or "" for token in ids])
