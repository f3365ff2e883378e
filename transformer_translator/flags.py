"""train.py's command line, made from the fields of Settings."""

import argparse
from dataclasses import Field, fields
from typing import Any

from .settings import BUDGETS, CHOICES, NEW_RUN, PRESETS, Settings

ABOUT = "Train a translator on parallel text. The same command again resumes, as does --out RUN."
EXAMPLES = """A flag wins over the preset; docs/training.md lists the presets. Examples:
  python train.py                              English to Spanish on OPUS-100, overnight
  python train.py --preset smoke               a toy corpus, with no network, in a minute
  python train.py --data a.tsv --out runs/a    your own text
  python train.py --data a.tsv --init starter  the same, from a trained model
  python train.py --source de --target en --minutes 30"""
HEADINGS = "what to train", "budget (give one)", "data", "recipe", "model"  # in --help's order


def spelling(name: str) -> str:
    return "--" + name.replace("_", "-")


def options(setting: Field[Any]) -> dict[str, Any]:
    """What argparse needs to know of a setting. It gets no default, so we see what was given."""
    text = setting.metadata.get("help", "")
    if setting.name in PRESETS["small"]:
        text += " (default: by preset)"
    elif default := NEW_RUN.get(setting.name, setting.default):
        text += f" (default: {default})"
    if setting.type is bool:
        return {"help": text, "action": argparse.BooleanOptionalAction}
    if setting.name in CHOICES:
        return {"help": text, "choices": CHOICES[setting.name]}
    return {"help": text, "type": setting.type}


def objection(setting: Field[Any], value: float) -> str:
    """Why a setting cannot have this number, if it cannot."""
    if setting.metadata.get("share") and value > 1:
        return "is a share of the budget, such as 0.05, and not a number of steps"
    limit = setting.metadata.get("below", 2**31)
    if not 0 <= value < limit:
        return f"must be at least 0 and below {limit}"
    if value == 0 and not setting.metadata.get("zero"):
        return "must be above 0"
    return ""


def parse_flags(argv: list[str] | None = None) -> dict[str, Any]:
    """The flags that were given."""
    parser = argparse.ArgumentParser(
        description=ABOUT,
        epilog=EXAMPLES,
        usage="%(prog)s [flags]",
        formatter_class=argparse.RawDescriptionHelpFormatter,
    )
    groups = {heading: parser.add_argument_group(heading) for heading in HEADINGS}
    settings = {setting.name: setting for setting in fields(Settings)}
    for setting in settings.values():
        if "heading" in setting.metadata:
            group = groups[setting.metadata["heading"]]
        group.add_argument(spelling(setting.name), **options(setting))
    parsed = vars(parser.parse_args(argv))
    flags = {name: value for name, value in parsed.items() if value is not None}
    if len(flags.keys() & BUDGETS) > 1:
        parser.error("give only one of --hours, --minutes, --epochs and --steps")
    for name, value in flags.items():
        if type(value) in (int, float) and (why := objection(settings[name], value)):
            parser.error(f"{spelling(name)} {why}")
    return flags
