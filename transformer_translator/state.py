"""How far a run has come, and how far it may go."""

import os
from dataclasses import dataclass, field

from .commands import UserError
from .settings import BUDGETS, Settings


@dataclass
class State:
    """Where a run stands. With the weights and the optimizers, it is all that resuming needs."""

    steps: int = 0
    epochs: float = 0
    seconds: float = 0
    unit: str = "steps"  # the budget lasts while this field goes from `start` to `end`
    start: float = 0
    end: float = 0
    first_epoch: float = 0  # or, if that is sooner, while the epochs go from here to `last_epoch`
    last_epoch: float = 0  # 0 for no such limit
    best: dict[str, float] = field(default_factory=dict)  # validation scores of model.pt
    next_evaluation: dict[str, float] = field(default_factory=dict)  # when these fields get there
    out_of_memory: list[int] = field(default_factory=list)  # the steps at which it happened
    log_size: int = 0
    finished: bool = False
    id: str = field(default_factory=lambda: os.urandom(8).hex())  # the run's, at Weights & Biases

    def progress(self) -> float:
        shares = [(getattr(self, self.unit) - self.start) / (self.end - self.start)]
        if self.last_epoch:
            shares.append((self.epochs - self.first_epoch) / (self.last_epoch - self.first_epoch))
        return min(1.0, max(shares))

    def span(self) -> float:
        """How long the budget will last, in its unit."""
        if self.last_epoch and self.progress():
            return (getattr(self, self.unit) - self.start) / self.progress()
        return self.end - self.start

    def evaluation_is_due(self) -> bool:
        reached = (getattr(self, name) >= at for name, at in self.next_evaluation.items())
        return all(reached) and self.progress() < 1  # the last one comes after the loop

    def plan_evaluation(self, cost: dict[str, float]) -> None:
        """Not before `cost` more is spent, nor before the budget spent has doubled or grown 5%."""
        plan = {name: getattr(self, name) + amount for name, amount in cost.items()}
        spent = getattr(self, self.unit)
        later = spent + min(spent, self.span() / 20)
        self.next_evaluation = plan | {self.unit: max(later, plan.get(self.unit, 0))}

    def is_best(self, scores: dict[str, float] | None) -> bool:
        """By BLEU, and in a tie or without it, by the loss, which is negated: more is better."""
        if not scores:
            return False
        to_beat = {name: self.best[name] for name in scores if name in self.best}
        if to_beat.keys() >= {"bleu", "loss"} and scores["loss"] > to_beat["loss"]:
            to_beat["bleu"] *= 0.98  # BLEU on a sample wobbles this much, and the loss hardly does
        return [scores[name] for name in to_beat] >= list(to_beat.values())

    def set_budget(self, s: Settings) -> None:
        """A new budget starts the schedule again, from where the run stands."""
        name = next(name for name in BUDGETS if getattr(s, name))
        unit, size = {"minutes": ("seconds", 60), "hours": ("seconds", 3600)}.get(name, (name, 1))
        spent, end = getattr(self, unit), getattr(s, name) * size
        is_same = (unit, end, s.max_epochs) == (self.unit, self.end, self.last_epoch)
        is_spent = spent >= end or 0 < s.max_epochs <= self.epochs
        if is_same or (is_spent and self.finished):
            return
        if is_spent:
            raise UserError(f"{s.out} has already spent that budget; give it a larger one")
        self.unit, self.start, self.end, self.finished = unit, spent, end, False
        self.first_epoch, self.last_epoch = self.epochs, s.max_epochs
