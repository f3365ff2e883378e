"""Other libraries' decoders, with random weights of a given shape, for extras/bench.py."""

import tempfile
from collections.abc import Callable
from typing import Any

import ctranslate2
import torch
import transformers
from ctranslate2.converters.transformers import MarianMTLoader
from torch import Tensor

from transformer import EOS, Config

# Takes a source [B, S], a beam and a length; returns how many tokens it made for each sentence.
Decoder = Callable[[Tensor, int, int], list[int]]


def marian(config: Config) -> Any:
    """Marian has the paper's architecture. Its last token is padding."""
    transformers.logging.set_verbosity_error()
    settings: dict[str, Any] = dict(
        vocab_size=config.vocab_size,
        d_model=config.d_model,
        activation_function="relu",
        scale_embedding=True,
        pad_token_id=config.vocab_size - 1,
        decoder_start_token_id=config.vocab_size - 1,
        eos_token_id=EOS,
        forced_eos_token_id=None,
    )
    for stack in "encoder", "decoder":
        settings[f"{stack}_layers"] = getattr(config, f"{stack}_layers")
        settings[f"{stack}_ffn_dim"] = config.d_ff
        settings[f"{stack}_attention_heads"] = config.heads
    return transformers.MarianMTModel(transformers.MarianConfig(**settings)).eval()


def hugging_face(config: Config, device: torch.device, dtype: torch.dtype) -> Decoder:
    model = marian(config).to(device, dtype)

    @torch.inference_mode()
    def decode(source: Tensor, beam: int, length: int) -> list[int]:
        options = dict(num_beams=beam, min_new_tokens=length, max_new_tokens=length)
        output = model.generate(source, attention_mask=torch.ones_like(source), **options)
        return [len(row) - 1 for row in output.tolist()]

    return decode


def ctranslate(config: Config, device: torch.device, compute_type: str) -> Decoder:
    spec = MarianMTLoader().get_model_spec(marian(config))
    vocabulary = ["<unk>", "<s>", "</s>", *map(str, range(3, config.vocab_size - 1))]
    spec.register_source_vocabulary(vocabulary)
    spec.register_target_vocabulary(vocabulary)
    spec.validate()
    spec.optimize()
    with tempfile.TemporaryDirectory() as folder:
        spec.save(folder)
        translator = ctranslate2.Translator(
            folder,
            device="cuda" if device.type == "cuda" else "cpu",  # it cannot use Apple's GPU
            compute_type=compute_type,
            intra_threads=torch.get_num_threads(),
        )

    def decode(source: Tensor, beam: int, length: int) -> list[int]:
        results = translator.translate_batch(
            [[vocabulary[token] for token in row] for row in source.tolist()],
            beam_size=beam,
            min_decoding_length=length,
            max_decoding_length=length,
        )
        return [len(result.hypotheses[0]) for result in results]

    return decode
