"""Members that train.py's Run once had. Programs may still use or override them; we do not."""

import functools
from collections.abc import Callable
from typing import Any

from .batches import Feed
from .checkpoint import Saver
from .guards import Guard
from .log import Logbook
from .scoring import Scorer

ATTRIBUTES = {  # for each part of a run, those that are its own now
    "corpus": "facts pairs splits",
    "feed": "batches",
    "guard": "bad_steps patience signals",
    "logbook": "at_log at_start figures totals wandb",
    "saver": "at_save folder",
    "scorer": "tokenizer",
}
PART_OF = {name: part for part, names in ATTRIBUTES.items() for name in names.split()}


def _now(part: str, method: Callable[..., Any]) -> Any:
    @functools.wraps(method)
    def forward(run: Any, /, *args: Any, **kwargs: Any) -> Any:
        owner = getattr(run, part)  # its class's method, since its own may be the override
        return getattr(type(owner), method.__name__)(owner, *args, **kwargs)

    forward.__dict__["place"] = part, method.__name__
    return forward


class OldNames:
    deal, next_batch = _now("feed", Feed.batches_of_epoch), _now("feed", Feed.next_batch)
    rehearse, should_stop = _now("guard", Guard.rehearse), _now("guard", Guard.should_stop)
    log, report = _now("logbook", Logbook.write), _now("logbook", Logbook.report)
    save, checkpoint = _now("saver", Saver.save), _now("saver", Saver.checkpoint)
    open_folder, test = _now("saver", Saver.open_folder), _now("scorer", Scorer.test)
    evaluate, directions = _now("scorer", Scorer.evaluate), _now("scorer", Scorer.directions)
    translator = _now("scorer", Scorer.translator)
    validation_loss = _now("scorer", Scorer.validation_loss)
    plan_evaluation = _now("scorer", Scorer.plan_evaluation)

    def __getattr__(self, name: str) -> Any:
        if name not in PART_OF:
            raise AttributeError(f"{type(self).__name__!r} object has no attribute {name!r}")
        return getattr(getattr(self, PART_OF[name]), name)

    def __setattr__(self, name: str, value: Any) -> None:
        if PART_OF.get(name) == "corpus":  # a tuple
            name, value = "corpus", vars(self)["corpus"]._replace(**{name: value})
        if name in PART_OF:
            return setattr(getattr(self, PART_OF[name]), name, value)
        object.__setattr__(self, name, value)
        if name in ATTRIBUTES and name != "corpus":
            self._hand_over(name, value)

    def _hand_over(self, name: str, part: Any) -> None:
        """Have a part use what subclasses override. What is added to Run itself is just new."""
        kinds = type(self).__mro__
        is_run = [OldNames in kind.__bases__ or "_hand_over" in vars(kind) for kind in kinds]
        subclasses = kinds[: is_run.index(True)]
        for old in {"should_stop"}.union(*map(vars, subclasses)):
            owner, new = getattr(vars(OldNames).get(old), "place", (PART_OF.get(old), old))
            if owner == name and getattr(type(self), old) is not vars(OldNames).get(old):
                setattr(part, new, getattr(self, old))
        if name == "scorer" and getattr(part.evaluate, "__func__", None) is not Scorer.evaluate:
            part.validate = part.evaluate  # which keeps the best itself, and returns no scores
