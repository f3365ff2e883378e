"""Which settings a run gets: from its flags, and from its folder, its preset or its first model."""

from dataclasses import asdict, replace
from pathlib import Path
from typing import Any

import torch

from transformer import Config, noam_schedule, pick_device

from .commands import UserError, checking_flags
from .model_file import STARTER, load_model, load_resume, model_path
from .settings import BUDGETS, NEW_RUN, PRESETS, SHAPE, Settings

Values = dict[str, Any]
NO_BUDGET = dict.fromkeys([*BUDGETS, "max_epochs"], 0)
NIGHT = dict(hours=8, max_epochs=40)


@checking_flags()
def make_settings(flags: Values) -> Settings:
    """A flag wins over a stored run's settings. For a new run, it wins over the preset."""
    flags = with_what_follows(flags)
    out = flags.get("out") or default_folder(flags)
    if saved := load_resume(Path(out)):
        values = stored_values(saved, flags, out)
    else:
        values = tuning_values(flags) if flags.get("init") else new_values(flags)
        if pick_device(flags.get("device", "auto")).type == "cuda":
            values["eval_sentences"] = 0
    if not flags.keys() & BUDGETS and (not saved or saved["state"]["finished"]):
        steps = not (values | flags).get("init") and PRESETS[values["preset"]].get("steps")
        values |= NO_BUDGET | ({"steps": steps} if steps else NIGHT)
    s = replace(Settings(**values | flags), out=out)
    if s.noam_warmup and not saved and "lr" not in flags:  # the paper's own peak
        peak = noam_schedule(s.noam_warmup, d_model=s.d_model, warmup_steps=s.noam_warmup)
        s = replace(s, lr=peak, muon_lr=flags.get("muon_lr", s.muon_lr * peak / s.lr))
    if s.general and not (s.init and {s.source, s.target} == {"en", "es"}):
        raise UserError("--general is for --init, and only for English and Spanish")
    pick_device(s.device)
    if s.d_model % s.heads or s.heads % (s.kv_heads or 1):
        raise UserError("--heads must divide --d-model, and --kv-heads must divide --heads")
    if s.source == s.target:
        raise UserError("--source and --target must name different languages")
    return s


def with_what_follows(flags: Values) -> Values:
    """The flags, and the settings that they leave no choice about."""
    implied: Values = dict(NO_BUDGET) if flags.keys() & BUDGETS else {}
    if "dropout" in flags:  # who names a rate means that rate
        implied["dropout_rise"] = 0.0
    if flags.get("init") not in (None, "", "starter"):
        flags = flags | {"init": str(model_path(flags["init"]).resolve())}
    return implied | flags


def default_folder(flags: Values) -> str:
    first = tuning_values(flags) if flags.get("init") else PRESETS.get(flags.get("preset", ""), {})
    asked = asdict(Settings()) | first | flags
    name = f"runs/{asked['source']}-{asked['target']}" + "-both" * asked["both_directions"]
    return first.get("out") or name + "-tuned" * bool(asked["init"])


def new_values(flags: Values) -> Values:
    device = pick_device(flags.get("device", "auto"))
    preset = flags.get("preset") or ("small" if device.type == "cpu" else "base")
    values = NEW_RUN | PRESETS[preset] | {"preset": preset}
    if "vocab_size" in flags:
        values["min_count"] = 0
    if flags.get("attention", "batched") != "batched":  # the simple ones cannot rotate
        values["positions"] = "sinusoidal"
    if device.type == "cuda":
        roomy = torch.cuda.device_count() and torch.cuda.get_device_properties().total_memory > 11e9
        if roomy and preset == "base" and not flags.keys() & {"batch_tokens", "accumulate"}:
            values |= dict(batch_tokens=8192, accumulate=1)  # the same update in half the launches
    return values


def tuning_values(flags: Values) -> Values:
    """For --init: that model's shape and languages, and a recipe that keeps most of its skill."""
    saved = load_model(flags["init"])
    values = asdict(Config(**saved["config"]))
    values |= dict(source=saved["source"], target=saved["targets"][0])
    values |= dict(both_directions=len(saved["targets"]) > 1, preset=saved["settings"]["preset"])
    if values["both_directions"]:  # either language may be named first
        if flags.get("source") == values["target"] or flags.get("target") == values["source"]:
            values |= dict(source=values["target"], target=values["source"])
    if any(flags.get(name, values[name]) != values[name] for name in ("source", "target")):
        ways = f"{values['source']} to {values['target']}" + " and back" * values["both_directions"]
        raise UserError(f"--init's model translates only {ways}; train this pair without --init")
    preset = flags.get("preset", values["preset"])
    asked = (PRESETS[preset] if preset != values["preset"] else {}) | flags
    if asked.get("vocab_size") == saved["settings"]["vocab_size"]:  # its corpus did not fill that
        values["vocab_size"] = asked["vocab_size"]
    for name in [*SHAPE, "both_directions"]:
        if asked.get(name, values[name]) != values[name]:
            flag = name.replace("_", "-") if name in flags else "preset"
            cause = f"the {name} of --init's model is {values[name]}, not {asked[name]}"
            raise UserError(f"{cause}; leave out --{flag}, or train without --init")
    width = values["d_model"]  # the presets' rates also fall with the width
    recipe = dict(lr=0.5 / width, muon_lr=1 / width, dropout=0.1, warmup=0.1, decay=0.9)
    if model_path(flags["init"]).samefile(STARTER) or saved["settings"]["hours"]:  # much to lose
        recipe |= dict(lr=0.07 / width, muon_lr=0.14 / width)
    if {values["source"], values["target"]} == {"en", "es"}:
        recipe["general"] = 1
    return NEW_RUN | values | recipe | dict(batch_tokens=1024, accumulate=1)


def stored_values(saved: Values, flags: Values, out: str) -> Values:
    values = asdict(Settings(**saved["settings"])) | {"device": "auto"}  # this machine may differ
    if flags.get("preset", values["preset"]) != values["preset"]:
        values |= PRESETS[flags["preset"]]
    data, usual = Path(values["data"]), PRESETS[values["preset"]].get("data", Settings.data)
    is_on_the_hub = saved["format"] > 1 and not data.is_absolute()  # format 1 has only a last name
    if not ("data" in flags or is_on_the_hub or data.exists()):
        if data.name != Path(usual).name:
            raise UserError(f"cannot find {data}, which {out} was trained on; name it with --data")
        values["data"] = usual
    return values
