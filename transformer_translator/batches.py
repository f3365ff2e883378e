"""From encoded pairs to padded batches, in an order that a resumed run finds again."""

from functools import cached_property
from typing import Any

import torch
from torch import Tensor

from transformer import PAD, bucket_width, length_buckets


class Pairs:
    """Encoded pairs, cut on demand out of one row of ids, which may be a mapped file."""

    def __init__(self, ids: Tensor, lengths: Tensor, both_directions: bool) -> None:
        """`ids` holds source, target, source, target, ...; each starts with a direction's tag."""
        ends = lengths.flatten().cumsum(0).view(-1, 2)  # [pairs, 2], like lengths
        starts = ends.sub_(lengths)
        if both_directions:  # every pair again, the other way round
            starts = torch.cat([starts, starts.flip(1)])
            lengths = torch.cat([lengths, lengths.flip(1)])
        # A target never keeps its tag, and a source only if there is a choice of direction.
        skipped = lengths.new_tensor([0 if both_directions else 1, 1])
        self.ids = ids
        self.starts = starts.add_(skipped)
        self.lengths = lengths - skipped

    def batch(self, rows: Tensor, device: torch.device) -> list[Tensor]:
        """Source [B, S] and target [B, T], padded to their longest; on MPS, to the bucket."""
        starts, lengths, sides = self.starts[rows], self.lengths[rows], []
        widths = lengths.amax(dim=0).tolist()
        if device.type == "mps":
            widths = [bucket_width(max(widths))] * 2
        for side, width in enumerate(widths):
            offsets = torch.arange(width)
            real = offsets < lengths[:, side, None]
            tokens = self.ids[(starts[:, side, None] + offsets) * real].long().where(real, PAD)
            cuda = device.type == "cuda"  # copying without waiting is safe only there
            sides.append((tokens.pin_memory() if cuda else tokens).to(device, non_blocking=cuda))
        return sides


class Feed:
    """A run's batches, one after another. A batch is a tensor of row numbers in Pairs."""

    def __init__(self, run: Any) -> None:
        self.run = run

    @cached_property
    def batches(self) -> list[Tensor]:
        return self.batches_of_epoch(int(self.run.state.epochs))

    def batches_of_epoch(self, epoch: int) -> list[Tensor]:
        """They depend only on the seed, so a resumed run finds them again."""
        s, lengths = self.run.settings, self.run.corpus.pairs.lengths
        return length_buckets(lengths, batch_tokens=s.batch_tokens, seed=s.seed * 1_000_003 + epoch)

    def next_batch(self) -> Tensor:
        state = self.run.state
        count = round(state.epochs * len(self.batches))  # every epoch has as many
        epoch, index = divmod(count, len(self.batches))
        if index == 0 and epoch > 0:
            self.batches = self.batches_of_epoch(epoch)
        state.epochs = (count + 1) / len(self.batches)
        return self.batches[index]
