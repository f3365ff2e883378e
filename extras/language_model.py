"""Train a small GPT on any text file, and let it write.

    python extras/language_model.py book.txt --prompt "Once upon a time"

This is the worked example of transformer.py in another project: it uses nothing else of ours.
"""

import argparse
import math
import sys
import time
from pathlib import Path

import torch
import torch.nn.functional as F
from tokenizers import ByteLevelBPETokenizer
from torch import Tensor

sys.path.insert(0, str(Path(__file__).resolve().parents[1]))  # or copy transformer.py beside this
from transformer import (
    Config,
    DecoderOnlyTransformer,
    KVCache,
    Muon,
    budget_schedule,
    generate,
    pick_device,
)

CONTEXT, BATCH = 64, 32  # tokens in a window of text; windows in a step


def windows(text: str, tokenizer: ByteLevelBPETokenizer) -> Tensor:
    """[N, CONTEXT + 1]: a window holds the inputs and, one place on, what they should predict."""
    lines = text.splitlines(keepends=True)  # a whole book at once would take much more memory
    ids = torch.tensor([token for line in lines for token in tokenizer.encode(line).ids])
    if len(ids) <= CONTEXT:
        raise ValueError("the text is too short; give at least a few thousand words")
    return ids.unfold(0, CONTEXT + 1, CONTEXT)


def loss(model: DecoderOnlyTransformer, batch: Tensor) -> Tensor:
    return F.cross_entropy(model(batch[:, :-1]).flatten(0, 1), batch[:, 1:].flatten())


def fit(model: DecoderOnlyTransformer, data: Tensor, steps: int) -> None:
    matrices = [p for p in model.blocks.parameters() if p.ndim == 2]
    others = [p for p in model.parameters() if p.ndim != 2] + [model.embedding.table]
    optimizers = [Muon(matrices, lr=0.015), torch.optim.Adam(others, lr=6e-3)]
    for step in range(1, steps + 1):
        value = loss(model, data[torch.randint(len(data), (BATCH,))])
        value.backward()
        share = budget_schedule(step / (steps + 1), warmup=0.03, decay=0.5)
        for optimizer in optimizers:
            optimizer.param_groups[0]["lr"] = share * optimizer.defaults["lr"]
            optimizer.step()
        model.zero_grad()
        if step % 50 == 0:
            print(f"step {step}: loss {value.item():.2f}", flush=True)


@torch.inference_mode()
def perplexity(model: DecoderOnlyTransformer, data: Tensor) -> float:
    """Among how many equally likely tokens the model hesitates, in effect."""
    total = sum(loss(model, batch).item() * len(batch) for batch in data.split(BATCH))
    return math.exp(total / len(data))


@torch.inference_mode()
def sample(model: DecoderOnlyTransformer, prompt: Tensor, cache: KVCache) -> Tensor:
    """The bare loop inside generate(), with a cache to look into.  [B, L] -> [B, CONTEXT]"""
    pieces = [prompt]
    for _ in range(CONTEXT - prompt.size(1)):
        logits = model(pieces[-1], cache)[:, -1]  # the whole prompt at first, then one token
        pieces.append(torch.multinomial((logits / 0.8).softmax(dim=-1), 1))  # 0.8: a bit cautious
    return torch.cat(pieces, dim=1)


def main() -> None:
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter
    )
    parser.add_argument("file", type=Path, help="UTF-8 text; its last 5%% is held out")
    parser.add_argument("--kv-heads", type=int, choices=[8, 4, 2, 1], default=2, help="of 8 heads")
    parser.add_argument("--steps", type=int, default=400, help="(default: 400)")
    parser.add_argument("--prompt", default="The", help="the start of the samples")
    parser.add_argument("--length", type=int, default=CONTEXT, help="tokens in each sample")
    parser.add_argument("--device", default="auto", choices=["auto", "cpu", "mps", "cuda"])
    args = parser.parse_args()
    torch.manual_seed(0)
    text, device = args.file.read_text(encoding="utf-8-sig"), pick_device(args.device)
    parts = text[: len(text) * 19 // 20], text[len(text) * 19 // 20 :]
    tokenizer = ByteLevelBPETokenizer()
    tokenizer.train_from_iterator(parts[0].splitlines(True), vocab_size=2000, show_progress=False)
    training, held_out = (windows(part, tokenizer).to(device) for part in parts)
    prompt = tokenizer.encode(args.prompt).ids
    if not 0 < len(prompt) < CONTEXT:
        raise ValueError(f"the prompt must have from 1 to {CONTEXT - 1} tokens")
    if args.length <= len(prompt):
        raise ValueError(f"--length must be more than the prompt's {len(prompt)} tokens")

    config = Config(
        vocab_size=tokenizer.get_vocab_size(),
        d_model=128,
        d_ff=512,
        heads=8,
        kv_heads=args.kv_heads,
        decoder_layers=3,
        dropout=0.0,
    )
    model = DecoderOnlyTransformer(config).to(device)
    fit(model, training, args.steps)
    print(f"Held-out perplexity: {perplexity(model.eval(), held_out):.1f}")

    sample(model, torch.tensor([prompt], device=device), cache := KVCache())
    size = sum(key.nbytes + value.nbytes for key, value in cache.prefix.values())
    print(f"Cache: {size // cache.length:,} bytes a token")

    seconds, room = [], args.length - len(prompt)
    for _ in range(5):
        start = time.perf_counter()
        samples = generate(
            model, [prompt] * BATCH, max_new_tokens=room, temperature=0.8, context=CONTEXT
        )
        seconds.append(time.perf_counter() - start)
    speed = BATCH * room / sorted(seconds)[2]
    print(f"Sampling {BATCH} texts at once: {speed:,.0f} tokens/s (median of five)")
    print(*(repr(tokenizer.decode(prompt + new)) for new in samples[:3]), sep="\n")


if __name__ == "__main__":
    sys.stdout.reconfigure(encoding="utf-8")  # type: ignore[union-attr]
    try:
        main()
    except KeyboardInterrupt:
        sys.exit(130)
    except UnicodeDecodeError:
        sys.exit("error: the file is not UTF-8; save it as UTF-8")
    except (OSError, ValueError) as error:
        sys.exit(f"error: {error}")
