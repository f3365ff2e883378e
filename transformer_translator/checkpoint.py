"""The run folder: what a run saves, and how it goes on from there."""

import copy
from dataclasses import asdict
from pathlib import Path
from typing import Any

import torch

from transformer import EOS

from .guards import NOT_FINITE
from .model_file import FORMAT, load_file, save
from .run import AnyRun
from .settings import FIXED
from .state import State

SAVE_EVERY = 240  # seconds


class Saver:
    def __init__(self, run: AnyRun) -> None:
        self.run = run
        self.folder = Path(run.settings.out)
        self.at_save = State()

    def open_folder(self) -> dict[str, Any]:
        """What resume.pt holds, if there is one, and if it is this run's."""
        if not (self.folder / "resume.pt").exists():
            if (self.folder / "model.pt").exists() or (self.folder / "log.jsonl").exists():
                raise ValueError(f"{self.folder} holds a run with no resume.pt; use another --out")
            return {}
        saved = load_file(self.folder / "resume.pt")
        for name in FIXED:
            if (old := saved["settings"][name]) != (new := getattr(self.run.settings, name)):
                cause = f"{self.folder} holds a run whose {name} is {old}, not {new}"
                raise ValueError(f"{cause}; repeat its command, or give this one another --out")
        return saved

    def restore(self, saved: dict[str, Any]) -> State:
        """Put what open_folder() found into the model and the optimizers."""
        run = self.run
        if saved:
            if saved["digest"] != run.corpus.facts["digest"]:
                raise ValueError(
                    f"{self.folder} holds a run on other data; give this one another --out"
                )
            run.model.load_state_dict(saved["weights"])
            for optimizer, stored in zip(run.optimizers, saved["optimizers"], strict=True):
                optimizer.load_state_dict(optimizer.state_dict() | {"state": stored})
        state = State(**saved.get("state", {}))
        state.set_budget(run.settings)
        return state

    def save(self, name: str, **contents: Any) -> None:
        """Write the weights, and what describes them, with `contents`."""
        model, s = self.run.model, self.run.settings
        probe = torch.full((1, 2), EOS, device=self.run.device)
        if not model(probe, probe).isfinite().all():  # every weight takes part in this
            raise ValueError(NOT_FINITE)
        weights = {name: tensor.cpu() for name, tensor in model.state_dict().items()}
        settings = asdict(s) | {"data": Path(s.data).name, "out": ""}
        contents |= dict(config=asdict(model.config), settings=settings, weights=weights)
        save({"format": FORMAT, **contents}, self.folder / name)

    def checkpoint(self) -> None:
        run = self.run
        self.at_save = copy.copy(run.state)
        optimizers = [optimizer.state_dict()["state"] for optimizer in run.optimizers]
        state, digest = asdict(run.state), run.corpus.facts["digest"]
        self.save("resume.pt", state=state, optimizers=optimizers, digest=digest)

    def is_due(self) -> bool:
        return self.run.state.seconds - self.at_save.seconds > SAVE_EVERY
