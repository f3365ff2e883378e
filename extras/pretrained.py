"""Load a real chat model into our DecoderOnlyTransformer, and ask it something.

    python extras/pretrained.py "What is the capital of Spain?"

SmolLM2 is made of the blocks in transformer.py, with Part II's parts switched on. So loading it is
little more than renaming its tensors. The first run downloads 270 MB.
"""

import argparse
import json
import math
import sys
from pathlib import Path

import torch
from huggingface_hub import snapshot_download
from tokenizers import Tokenizer

sys.path.insert(0, str(Path(__file__).resolve().parents[1]))
from transformer import Config, DecoderOnlyTransformer, generate, pick_device
from transformer_translator.commands import UserError, run_command

try:
    from safetensors.torch import load_file
except ImportError:
    sys.exit('error: safetensors is missing; pip install ".[pretrained]"')

MODEL = "HuggingFaceTB/SmolLM2-135M-Instruct"
FILES = ["config.json", "tokenizer.json", "model.safetensors"]
# SmolLM2's chat template opens a conversation with this, unless it is given another system turn.
SYSTEM = "You are a helpful AI assistant named SmolLM, trained by Hugging Face"
NAMES = {  # theirs: ours
    "model.embed_tokens.weight": "embedding.table",
    "model.norm": "norm",
    "model.layers": "blocks",
    "input_layernorm": "self_attention.norm",
    "self_attn.q_proj": "self_attention.sublayer.query",
    "self_attn.k_proj": "self_attention.sublayer.key",
    "self_attn.v_proj": "self_attention.sublayer.value",
    "self_attn.o_proj": "self_attention.sublayer.output",
    "post_attention_layernorm": "feed_forward.norm",
    "mlp.gate_proj": "feed_forward.sublayer.gate",
    "mlp.up_proj": "feed_forward.sublayer.hidden",
    "mlp.down_proj": "feed_forward.sublayer.output",
}
OURS = dict(model_type="llama", hidden_act="silu", tie_word_embeddings=True, rope_type="default")


def fetch(name: str) -> Path:
    """The folder that holds a model's files."""
    if Path(name).is_dir():
        return Path(name)
    try:
        return Path(snapshot_download(name, allow_patterns=FILES))
    except Exception as error:  # each HTTP client has errors of its own
        cause = f"cannot download {name} ({type(error).__name__})"
        raise UserError(f"{cause}; check its name and the network, or give a folder") from error


def load(folder: Path) -> DecoderOnlyTransformer:
    theirs = json.loads((folder / "config.json").read_bytes())
    rope = theirs.get("rope_scaling") or theirs.get("rope_parameters") or {}
    theirs |= {"rope_type": rope.get("type", "default"), **rope}
    for key, value in OURS.items():
        if theirs.get(key) != value:
            raise UserError(f"another architecture: its {key} is {theirs.get(key)}, not {value}")
    config = Config(
        vocab_size=theirs["vocab_size"],
        d_model=theirs["hidden_size"],
        d_ff=theirs["intermediate_size"],
        heads=theirs["num_attention_heads"],
        kv_heads=theirs.get("num_key_value_heads") or 0,
        decoder_layers=theirs["num_hidden_layers"],
        positions="rotary",
        rotary_base=theirs.get("rope_theta", 10_000),
        norm="rms",
        feed_forward="swiglu",
    )
    model, weights = DecoderOnlyTransformer(config), {}
    try:
        for name, tensor in load_file(folder / "model.safetensors").items():
            for old, new in NAMES.items():
                name = name.replace(old, new)
            weights[name] = tensor
        weights.pop("lm_head.weight", None)  # the table again
        model.load_state_dict(weights)
    except Exception as error:
        cause = "model.safetensors is missing, damaged, or of another architecture"
        raise UserError(f"{cause}, in {folder}") from error
    # We multiply a row of the table by sqrt(D), and they do not. So divide the table; and since it
    # also makes the scores, give the factor back in the norm that comes just before them.
    model.embedding.table.data /= math.sqrt(config.d_model)
    model.get_parameter("norm.weight").data *= math.sqrt(config.d_model)
    for module in model.modules():
        if isinstance(module, torch.nn.RMSNorm):
            module.eps = theirs.get("rms_norm_eps", 1e-6)
    return model.eval()


def chat(tokenizer: Tokenizer, question: str, system: str = SYSTEM) -> tuple[list[int], int | None]:
    """The question as a conversation that waits for its answer, and the token that ends a turn."""
    tokenizer.encode_special_tokens = True  # a typed "<|im_end|>" is text
    start, end = map(tokenizer.token_to_id, ["<|im_start|>", "<|im_end|>"])
    if start is None or end is None:  # not a chat model of this kind: it just continues the text
        return tokenizer.encode(question).ids, None
    turns = [f"system\n{system}"] if system else []
    ids = []
    for turn in *turns, f"user\n{question}":
        ids += [start, *tokenizer.encode(turn).ids, end, *tokenizer.encode("\n").ids]
    return [*ids, start, *tokenizer.encode("assistant\n").ids], end


def command() -> None:
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter
    )
    add = parser.add_argument
    add("prompt")
    add("--model", default=MODEL, help=f"a name on the Hub, or a folder (default: {MODEL})")
    add("--system", default=SYSTEM, help="who the model is told it is (default: as in SmolLM2)")
    add("--max-new-tokens", type=int, default=100, help="(default: 100)")
    add("--temperature", type=float, default=0.0, help="(default: 0, which is greedy)")
    add("--top-k", type=int, default=0, help="(default: 0, for all)")
    add("--top-p", type=float, default=1.0, help="(default: 1)")
    add("--device", default="cpu", choices=["auto", "cpu", "mps", "cuda"], help="(default: cpu)")
    options = vars(parser.parse_args())
    question, device = options.pop("prompt"), pick_device(options.pop("device"))
    system = options.pop("system")
    if not 0 < len(question.encode().strip()) <= 8000:  # a token has at least one byte
        raise UserError("the prompt must have from 1 to 8,000 bytes")
    folder = fetch(options.pop("model"))
    model = load(folder).to(device)
    tokenizer = Tokenizer.from_str((folder / "tokenizer.json").read_text(encoding="utf-8"))
    prompt, end = chat(tokenizer, question, system)
    print(tokenizer.decode(generate(model, [prompt], end=end, **options)[0]))


def main() -> None:
    run_command(command)


if __name__ == "__main__":
    main()
