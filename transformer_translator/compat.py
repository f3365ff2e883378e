"""Names that programs could use in train.py, translate.py and prepare.py, and that now live here.

Nothing in this project needs them. Each script hands over its globals in one line, and gets them.
"""

import importlib
import inspect
from collections.abc import Sequence
from dataclasses import fields
from functools import partial, partialmethod
from operator import attrgetter
from typing import Any

from .commands import complain

# For each script: the package's modules, and the names that are theirs now ("old=new" if renamed).
MOVED = {
    "translate": {
        "model_file": "FORMAT MODEL_FACTS STARTER load_file",
        "compat": "translate_sentences",
        "habits": "Habits conform",
        "pasted_text": "ABBREVIATIONS LOOP MAX_LINE NOT_ABBREVIATED SEPARATORS tidy",
        "vocabulary": "SPECIAL_TOKENS TAGS TO_SOURCE TO_TARGET load_tokenizer plain",
    },
    "prepare": {
        "headings": "CODES LANGUAGES column_name",
        "own_corpus": "write_split",
        "tables": "QUOTED Row find_header pick_columns pick_separator read_rows read_table",
        "text_files": "MAX_LINE NOT_TEXT Pair read_aligned read_lines",
        "vocabulary": "plain",
    },
    "train": {
        "batches": "Pairs",
        "checkpoint": "SAVE_EVERY",
        "corpus": "CACHE_VERSION write_cache",
        "flags": "EXAMPLES",
        "guards": "NOT_FINITE OUT_OF_MEMORY catch_signals",
        "launch": "announce",
        "log": "say start_wandb",
        "model_file": "load_file save",
        "habits": "habits=writing_habits",
        "scoring": "BLEU_TOKENS Translator sacrebleu score",
        "settings": "BUDGETS CHOICES FIXED PRESETS",
        "splits": "Texts cache_folder datasets load_splits spread=evenly_spaced texts",
        "state": "State",
        "vocabulary": "TO_SOURCE TO_TARGET load_tokenizer plain train_tokenizer",
    },
}
# The same for Run: its parts, and the methods and attributes that are theirs now.
METHODS = {
    "feed": "deal=batches_of_epoch next_batch",
    "guard": "rehearse should_stop",
    "logbook": "log=write report",
    "saver": "checkpoint open_folder save",
    "scorer": "directions evaluate plan_evaluation test translator validation_loss",
}
ATTRIBUTES = {
    "corpus": "facts pairs splits",
    "feed": "batches",
    "guard": "bad_steps patience signals",
    "logbook": "at_log at_start figures totals wandb",
    "saver": "at_save folder",
    "scorer": "tokenizer",
}


def entries(table: dict[str, str]) -> list[tuple[str, str, str]]:
    """Each old name, its new owner, and its name there."""
    return [
        (name.split("=")[0], owner, name.split("=")[-1])
        for owner, names in table.items()
        for name in names.split()
    ]


def restore_names(script: str, names: dict[str, Any]) -> None:
    for old, module, new in entries(MOVED[script]):
        names.setdefault(old, getattr(importlib.import_module(f".{module}", __package__), new))
    if script == "train":
        may_be_zero = [f.name for f in fields(names["Settings"]) if f.metadata.get("zero")]
        names["MAY_BE_ZERO"] = " ".join(may_be_zero)
        names["command"] = lambda s, kind=names["Run"]: names["launch"](s, kind, names["train"])
        restore_members(names["Run"])


def restore_members(kind: Any) -> None:
    """Lead Run's old members to its parts, and the parts to a subclass's overrides."""
    members: dict[str, Any] = {}
    for old, part, new in entries(METHODS):
        members[old] = partialmethod(call_part, part, new)
    for old, part, new in entries(ATTRIBUTES):
        members[old] = property(attrgetter(f"{part}.{new}"), partial(set_in_part, part, new))
    for old, member in members.items():
        setattr(kind, old, member)

    def assign(run: Any, name: str, value: Any) -> None:
        object.__setattr__(run, name, value)
        for old, part, new in entries(METHODS) + entries(ATTRIBUTES):
            if name == part and inspect.getattr_static(run, old) is not members[old]:
                setattr(value, new, getattr(run, old))

    kind.__setattr__ = assign


def call_part(run: Any, part: str, method: str, /, *args: Any, **kwargs: Any) -> Any:
    owner = getattr(run, part)
    return getattr(type(owner), method)(owner, *args, **kwargs)  # the class's: not the override


def set_in_part(part: str, name: str, run: Any, value: Any) -> None:
    owner = getattr(run, part)
    if part == "corpus":  # a tuple
        run.corpus = owner._replace(**{name: value})
    else:
        setattr(owner, name, value)


def translate_sentences(
    sentences: list[str], *, translator: Any, to: str | None, beam: int
) -> list[str]:
    return translator.translate_sentences(sentences, to=to, beam=beam)


class OldTranslator:
    def by_sentence(
        self: Any,
        texts: Sequence[str],
        to: str | None,
        translate: Any,
        *,
        warn: Any = complain,
        first_line: int = 1,
    ) -> list[str]:
        return self.translate_texts(texts, self.habits[self.reads(to)], translate, warn, first_line)

    def with_stand_ins(self: Any, sentences: list[str], habits: Any, translate: Any) -> list[Any]:
        return [(done.text, done.lost) for done in self.attempts(sentences, habits, translate)]
