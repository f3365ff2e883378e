"""The smallest training loop: learn to write a number backwards. python extras/minimal.py

It needs only Part I of transformer.py.
"""

import sys
from pathlib import Path

import torch

sys.path.insert(0, str(Path(__file__).resolve().parents[1]))  # or copy transformer.py beside this
from transformer import EOS, PlainConfig, PlainTransformer, plain_search, training_step

ZERO = 3  # ids 0 to 2 are PAD, BOS and EOS, so the digits are 3 to 12
STEPS = 300


def make_batch(size: int) -> tuple[torch.Tensor, torch.Tensor]:
    """Random numbers of six digits, and the same backwards. Both end in EOS: [size, 7]."""
    digits, end = ZERO + torch.randint(10, (size, 6)), torch.full((size, 1), EOS)
    return torch.cat([digits, end], dim=1), torch.cat([digits.flip(1), end], dim=1)


def main() -> None:
    torch.manual_seed(0)
    config = PlainConfig(vocab_size=13, d_model=64, d_ff=128, encoder_layers=1, decoder_layers=1)
    model = PlainTransformer(config)
    optimizer = torch.optim.Adam(model.parameters(), lr=2e-3)
    for step in range(1, STEPS + 1):
        source, target = make_batch(64)
        loss = training_step(model, optimizer, source, target)
        if step % 50 == 0:
            print(f"step {step}: loss {loss:.2f}")

    source, _ = make_batch(5)  # new numbers, and now the model gets no help
    for question, answer in zip(source.tolist(), plain_search(model.eval(), source), strict=True):
        print(*(token - ZERO for token in question[:-1]), "->", *(token - ZERO for token in answer))


if __name__ == "__main__":
    main()
