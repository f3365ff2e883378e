"""Other libraries' decoders, mostly with random weights of a given shape, for extras/bench.py."""

import tempfile
from collections.abc import Callable
from typing import Any

import ctranslate2
import torch
import transformers
from ctranslate2.converters.transformers import MarianMTLoader
from tokenizers import Tokenizer
from torch import Tensor

from extras import pretrained
from transformer import EOS, Config, generate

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


def language_models(name: str | None, device: torch.device) -> tuple[dict[str, Any], Any]:
    """One model in both libraries: their 40 greedy tokens for a question, and their logits' gap."""
    folder = pretrained.fetch(name or pretrained.MODEL)
    tokenizer = Tokenizer.from_file(str(folder / "tokenizer.json"))
    ours = pretrained.load(folder).to(device)
    theirs: Any = transformers.AutoModelForCausalLM.from_pretrained(folder, dtype="float32")
    theirs.to(device)
    theirs.generation_config.eos_token_id = None  # so that both write all 40

    def ids(question: str) -> Tensor:
        return torch.tensor([pretrained.chat(tokenizer, question)[0]], device=device)

    def write_ours(question: str) -> list[int]:
        return generate(ours, ids(question).tolist(), max_new_tokens=40)[0]

    @torch.inference_mode()
    def write_theirs(question: str) -> list[int]:
        prompt = ids(question)
        options = dict(attention_mask=torch.ones_like(prompt), do_sample=False, max_new_tokens=40)
        return list(theirs.generate(prompt, **options)[0, prompt.size(1) :].tolist())

    @torch.inference_mode()
    def logit_error(question: str) -> float:
        return float((ours(ids(question)) - theirs(ids(question)).logits).abs().max())

    return {"ours": write_ours, "Hugging Face": write_theirs}, logit_error
