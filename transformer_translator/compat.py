"""Names that programs could use in train.py, translate.py and prepare.py, and that now live here.

Nothing in this project needs them. Each script hands over its globals in one line, and gets them.
"""

import importlib
from dataclasses import fields
from typing import Any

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
        "commands": "say",
        "corpus": "CACHE_VERSION write_cache",
        "flags": "EXAMPLES",
        "guards": "NOT_FINITE OUT_OF_MEMORY catch_signals",
        "launch": "announce",
        "log": "start_wandb",
        "model_file": "load_file save",
        "habits": "habits=writing_habits",
        "run": "OldNames",
        "scoring": "BLEU_TOKENS Translator sacrebleu score",
        "settings": "BUDGETS CHOICES FIXED PRESETS",
        "splits": "Texts cache_folder datasets load_splits spread=evenly_spaced texts",
        "state": "State",
        "vocabulary": "TO_SOURCE TO_TARGET load_tokenizer plain train_tokenizer",
    },
}


def restore_names(script: str, names: dict[str, Any]) -> None:
    for module, listed in MOVED[script].items():
        found = importlib.import_module(f".{module}", __package__)
        for name in listed.split():
            names.setdefault(name.split("=")[0], getattr(found, name.split("=")[-1]))
    if script == "train":
        may_be_zero = [f.name for f in fields(names["Settings"]) if f.metadata.get("zero")]
        names.setdefault("MAY_BE_ZERO", " ".join(may_be_zero))
        if not issubclass(names["Run"], names["OldNames"]):  # in an older copy of the script
            names["Run"] = type("Run", (names["Run"], names["OldNames"]), {})
        launch, train = names["launch"], names["train"]
        names.setdefault("command", lambda s, kind=names["Run"]: launch(s, kind, train))


def translate_sentences(
    sentences: list[str], *, translator: Any, to: str | None, beam: int
) -> list[str]:
    return translator.translate_sentences(sentences, to=to, beam=beam)
