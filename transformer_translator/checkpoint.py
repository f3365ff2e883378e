"""The run folder: what a run saves, and how it goes on from there."""

import copy
from dataclasses import asdict
from pathlib import Path
from typing import Any

import torch

from transformer import EOS

from .commands import UserError, say
from .guards import NOT_FINITE
from .model_file import FORMAT, MODEL_FACTS, load_model, load_resume, save
from .settings import FIXED, PRESETS, Settings
from .splits import corpus_files
from .state import State
from .vocabulary import TAGS

SAVE_EVERY = 240  # seconds


def with_whole_path(s: Settings) -> dict[str, Any]:
    """The settings, such that a local corpus is found from any working directory."""
    return asdict(s) | {"data": str(Path(s.data).resolve()) if Path(s.data).exists() else s.data}


class Saver:
    def __init__(self, run: Any) -> None:
        self.run = run
        self.folder = Path(run.settings.out)
        self.at_save = State()
        self.changes: list[str] = []  # what this command sets otherwise than the stored run did

    def open_folder(self) -> dict[str, Any]:
        """What resume.pt holds, if there is one, and if it is this run's."""
        s, saved = self.run.settings, load_resume(self.folder)
        if not saved:
            if (self.folder / "model.pt").exists() or (self.folder / "log.jsonl").exists():
                way_out = "use another --out, with --init if you want to go on from its model"
                raise UserError(f"{self.folder} holds a run with no resume.pt; {way_out}")
            return {}
        stored, now = asdict(Settings(**saved["settings"])), with_whole_path(s)
        changes = {name: (old, now[name]) for name, old in stored.items() if old != now[name]}
        for name in filter(changes.get, FIXED):
            old, new = (value if value != "" else "none" for value in changes[name])
            cause = f"{self.folder} holds a run whose {name} is {old}, not {new}"
            flag = "--preset" if "preset" in changes and name in PRESETS[s.preset] else "that flag"
            raise UserError(f"{cause}; leave {flag} out, or give this run another --out")
        unsaid = ["out", "device"] + ["data"] * (saved["format"] == 1)  # which has no whole path
        self.changes = [f"{k} from {a} to {b}" for k, (a, b) in changes.items() if k not in unsaid]
        return saved

    def restore(self, saved: dict[str, Any]) -> State:
        """Put what open_folder() found, or else --init's weights, into the model and optimizers."""
        run, state = self.run, State(**saved.get("state", {}))
        if saved:
            if saved["digest"] != run.corpus.facts["digest"]:
                self.excuse_other_pairs(saved)
            run.model.load_state_dict(saved["weights"])
            for optimizer, stored in zip(run.optimizers, saved["optimizers"], strict=True):
                optimizer.load_state_dict(optimizer.state_dict() | {"state": stored})
        elif run.settings.init:
            first = load_model(run.settings.init)
            if first["source"] != run.settings.source:  # the languages swap, and so do their tags
                table = first["weights"]["embedding.table"]
                table[[*TAGS]] = table[[*reversed(TAGS)]]
            run.model.load_state_dict(first["weights"])
        state.set_budget(run.settings)
        state.finished &= (self.folder / "model.pt").exists()
        return state

    def excuse_other_pairs(self, saved: dict[str, Any]) -> None:
        """Refuse them, unless the files are untouched: format 2's release read a few otherwise."""
        data, model = Path(saved["settings"]["data"]), self.folder / "model.pt"
        if saved["format"] == 2 and data == Path(self.run.settings.data).resolve():
            changed = max(path.stat().st_mtime for path in corpus_files(data, "**/*"))
            if model.exists() and changed < model.stat().st_mtime:  # model.pt has the tokenizer
                return say(f"The release that began this run read {data} a little otherwise.")
        raise UserError(f"{self.folder} holds a run on other data; give this one another --out")

    def save(self, name: str, **contents: Any) -> None:
        """Write the weights, and what describes them, with `contents`."""
        model, s = self.run.model, self.run.settings
        probe = torch.full((1, 2), EOS, device=self.run.device)
        if not model(probe, probe).isfinite().all():  # every weight takes part in this
            raise UserError(NOT_FINITE)
        weights = {name: tensor.cpu() for name, tensor in model.state_dict().items()}
        settings = with_whole_path(s) | {"out": ""}
        if name != "resume.pt":  # a model gets passed around, so it tells nothing of this machine
            settings |= {"data": Path(s.data).name, "init": Path(s.init).name}
        contents |= dict(config=asdict(model.config), settings=settings, weights=weights)
        save({"format": FORMAT, **contents}, self.folder / name)

    def keep_best(self, scores: dict[str, float]) -> None:
        """Write the present weights as model.pt, with their validation scores."""
        run, translator = self.run, self.run.scorer.translator(self.run.model)
        facts = {name: getattr(translator, name) for name in MODEL_FACTS}
        means = {name: abs(total) / len(translator.targets) for name, total in scores.items()}
        facts["validation"] = {"step": run.state.steps, **means}
        self.save("model.pt", tokenizer=run.corpus.facts["tokenizer"], **facts)
        run.state.best = scores

    def checkpoint(self) -> None:
        run = self.run
        if run.state.best and not (self.folder / "model.pt").exists():
            say(f"{self.folder} has lost its model.pt; the latest weights take its place.")
            run.state.best = {}
        self.at_save = copy.copy(run.state)
        optimizers = [optimizer.state_dict()["state"] for optimizer in run.optimizers]
        facts = {name: run.corpus.facts[name] for name in ("digest", "inherited")}
        self.save("resume.pt", state=asdict(run.state), optimizers=optimizers, **facts)

    def is_due(self) -> bool:
        return self.run.state.seconds - self.at_save.seconds > SAVE_EVERY
