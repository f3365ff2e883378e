"""Write a model for CTranslate2, which translates several times faster and needs no torch.

    python extras/export.py --model runs/en-es --out exported --int8

docs/export.md has the few lines that translate with the result.
"""

import argparse
import json
import sys
import tempfile
from pathlib import Path
from typing import Any

import torch
from tokenizers import Regex, Tokenizer, normalizers, processors
from torch import nn

sys.path.insert(0, str(Path(__file__).resolve().parents[1]))
from transformer import BOS, EOS, PAD, Config, Transformer, sinusoidal_positions
from transformer_translator.commands import UserError, run_command
from transformer_translator.model_file import newest_model
from transformer_translator.translator import Translator
from transformer_translator.vocabulary import SPECIAL_TOKENS, TO_TARGET

try:
    from ctranslate2 import specs
except ImportError:
    sys.exit('error: ctranslate2 is missing; pip install ".[export]"')

POSITIONS = 2 * 1024 + 11  # it reads up to 1,024 tokens, and length_limits() doubles that
KNOWN = dict(positions="sinusoidal rotary none", norm="layer rms", feed_forward="relu swiglu")
KNOWN |= dict(attention="single per-head batched")  # a variant of your own needs code here


def copy_norm(spec: Any, norm: Any) -> None:
    spec.gamma = norm.weight
    if isinstance(norm, nn.LayerNorm):
        spec.beta = norm.bias


def copy_attention(spec: Any, residual: Any) -> None:
    """Any of our attentions as plain batched heads. It joins the projections of one input."""
    layer = residual.sublayer
    heads = getattr(layer, "heads", [layer])
    query, key, value = (
        torch.cat([getattr(head, name).weight for head in heads])
        for name in ("query", "key", "value")
    )
    if getattr(layer, "group_size", 1) > 1:  # each head gets a copy of its group's matrices
        key, value = (
            x.unflatten(0, (-1, layer.d_head)).repeat_interleave(layer.group_size, 0).flatten(0, 1)
            for x in (key, value)
        )
    output = torch.cat([head.output.weight for head in heads], dim=1)
    inputs = [[query, key, value]] if len(spec.linear) == 2 else [[query], [key, value]]
    for linear, weights in zip(spec.linear, [*inputs, [output]], strict=True):
        linear.weight = torch.cat(weights)
    copy_norm(spec.layer_norm, residual.norm)


def copy_feed_forward(spec: Any, residual: Any) -> None:
    names = {"linear_0": "hidden", "linear_1": "output"}
    if hasattr(residual.sublayer, "gate"):
        names |= {"linear_0": "gate", "linear_0_noact": "hidden"}
    for theirs, ours in names.items():
        for name, parameter in getattr(residual.sublayer, ours).named_parameters():
            setattr(getattr(spec, theirs), name, parameter)
    copy_norm(spec.layer_norm, residual.norm)


def empty_spec(config: Config) -> Any:
    for name, known in KNOWN.items():
        if getattr(config, name) not in known.split():
            raise UserError(f"the export does not know {name} = {getattr(config, name)}")
    is_gated = config.feed_forward == "swiglu"
    options: dict[str, Any] = dict(
        num_heads=1 if config.attention == "single" else config.heads,
        pre_norm=config.pre_norm,
        rms_norm=config.norm == "rms",
        ffn_glu=is_gated,
        activation=specs.Activation.SWISH if is_gated else specs.Activation.RELU,
    )
    if config.positions == "rotary":  # a rotary_dim of 0 means the whole head
        options |= dict(rotary_dim=0, rotary_interleave=False, rotary_base=config.rotary_base)
    encoder = specs.TransformerEncoderSpec(config.encoder_layers, **options)
    decoder = specs.TransformerDecoderSpec(config.decoder_layers, **options)
    return specs.TransformerSpec(encoder, decoder)


def make_spec(model: Transformer, tokens: list[str]) -> Any:
    config, table = model.config, model.embedding.table
    spec = empty_spec(config)
    for stack, blocks, norm in (
        (spec.encoder, model.encoder, model.encoder_norm),
        (spec.decoder, model.decoder, model.decoder_norm),
    ):
        for layer, block in zip(stack.layer, blocks, strict=True):
            copy_attention(layer.self_attention, block.self_attention)
            if stack is spec.decoder:
                copy_attention(layer.attention, block.cross_attention)
            copy_feed_forward(layer.ffn, block.feed_forward)
        if config.pre_norm:
            copy_norm(stack.layer_norm, norm)
        if config.positions != "rotary":  # its own sinusoids are in another order
            waves = sinusoidal_positions(torch.arange(POSITIONS), config.d_model)
            stack.position_encodings.encodings = waves * (config.positions == "sinusoidal")
    spec.encoder.embeddings[0].weight = spec.decoder.embeddings.weight = table
    spec.decoder.projection.weight = table
    spec.decoder.projection.bias = torch.zeros(len(table))
    spec.decoder.projection.bias[[PAD, BOS]] = -1e4  # never written, as in next_log_probs()
    spec.config.layer_norm_epsilon = 1e-5
    spec.config.unk_token, spec.config.eos_token = tokens[PAD], tokens[EOS]
    spec.config.bos_token = spec.config.decoder_start_token = tokens[BOS]
    spec.register_source_vocabulary(tokens)
    spec.register_target_vocabulary(tokens)
    return spec


def standalone_tokenizer(translator: Translator) -> Tokenizer:
    """A tokenizer that by itself does all that Translator.encode() does."""
    saved = json.loads(translator.tokenizer.to_str())
    tokenizer = Tokenizer.from_str(json.dumps(saved | {"added_tokens": []}))  # "[EOS]" is text
    plain = [
        normalizers.NFC(),
        normalizers.Replace(Regex("[’‘]"), "'"),
        normalizers.Replace(Regex(r"[\s\x1c-\x1f]+"), " "),
        normalizers.Strip(),
    ]
    tokenizer.normalizer = normalizers.Sequence([*plain, tokenizer.normalizer])
    tag = ["TAG"] if len(translator.targets) > 1 else []
    specials = [
        {"id": name, "ids": [number], "tokens": [SPECIAL_TOKENS[number]]}
        for name, number in (("TAG", TO_TARGET), ("END", EOS))
    ]
    tokenizer.post_processor = processors.TemplateProcessing(
        single=[*tag, "$A", "END"], special_tokens=specials
    )
    return tokenizer


def export(translator: Translator, out: Path, *, int8: bool = False) -> None:
    if out.exists() and any(out.iterdir()):
        raise UserError(f"{out} is not empty; remove it, or use another --out")
    vocabulary = translator.tokenizer.get_vocab()
    tokens = sorted(vocabulary, key=vocabulary.__getitem__)
    spec = make_spec(translator.model.requires_grad_(False), tokens)
    spec.validate()
    spec.optimize(quantization="int8" if int8 else None)
    out.mkdir(parents=True, exist_ok=True)
    with tempfile.TemporaryDirectory(dir=out) as draft:  # so that a failure leaves no half model
        spec.save(draft)
        standalone_tokenizer(translator).save(f"{draft}/tokenizer.json")
        for path in list(Path(draft).iterdir()):
            path.rename(out / path.name)


def command() -> None:
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter
    )
    parser.add_argument("--model", help="a model.pt or run (default: the newest, or the starter)")
    parser.add_argument("--out", type=Path, required=True, help="the folder to make")
    parser.add_argument("--int8", action="store_true", help="8-bit weights: smaller and faster")
    args = parser.parse_args()
    export(Translator.load(args.model or newest_model(), "cpu"), args.out, int8=args.int8)
    print(f"Wrote {args.out}; docs/export.md shows how to translate with it")


def main() -> None:
    run_command(command)


if __name__ == "__main__":
    main()
