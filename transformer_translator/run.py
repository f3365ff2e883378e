"""What the parts of a run may ask of it. The class itself, with the recipe, is train.py's Run."""

from __future__ import annotations

from typing import TYPE_CHECKING, Protocol

if TYPE_CHECKING:
    import torch
    from torch import Tensor

    from transformer import Transformer

    from .checkpoint import Saver
    from .corpus import Corpus
    from .guards import Guard
    from .log import Logbook
    from .scoring import Scorer
    from .settings import Settings
    from .state import State


class AnyRun(Protocol):
    settings: Settings
    device: torch.device
    precision: torch.dtype
    corpus: Corpus
    model: Transformer
    optimizers: list[torch.optim.Optimizer]
    state: State
    saver: Saver
    logbook: Logbook
    scorer: Scorer
    guard: Guard

    def loss(self, model: Transformer, source: Tensor, target: Tensor) -> tuple[Tensor, Tensor]: ...

    def backward(self, batches: list[Tensor]) -> Tensor: ...
