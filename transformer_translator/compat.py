"""Names that programs could use in train.py, translate.py and prepare.py, and that now live here.

Nothing in this project needs them. Each script hands over its globals in one line, and gets them.
"""

import importlib
from collections import ChainMap
from dataclasses import fields
from typing import Any

MOVED = {  # for each script, the names that it had ("old=new" if renamed)
    "translate": """ABBREVIATIONS FORMAT Habits LOOP MAX_LINE MODEL_FACTS NOT_ABBREVIATED SEPARATORS
        SPECIAL_TOKENS STARTER TAGS TO_SOURCE TO_TARGET conform load_file load_tokenizer plain tidy
        translate_sentences""",
    "prepare": """CODES LANGUAGES MAX_LINE NOT_TEXT Pair QUOTED Row column_name find_header
        pick_columns pick_separator plain read_aligned read_lines read_rows read_table
        write_split""",
    "train": """BLEU_TOKENS BUDGETS CACHE_VERSION CHOICES EXAMPLES FIXED NOT_FINITE OUT_OF_MEMORY
        OldNames PRESETS Pairs SAVE_EVERY State TO_SOURCE TO_TARGET Texts Translator announce
        cache_folder catch_signals datasets habits=writing_habits load_file load_splits
        load_tokenizer plain sacrebleu save say score spread=evenly_spaced start_wandb texts
        train_tokenizer write_cache""",
}
HOMES = {  # and the modules in which to look for them, in this order
    "translate": "compat habits model_file pasted_text vocabulary",
    "prepare": "headings own_corpus tables text_files vocabulary",
    "train": """batches checkpoint commands corpus flags guards habits launch log model_file run
        scoring settings splits state vocabulary""",
}


def restore_names(script: str, names: dict[str, Any]) -> None:
    homes = [importlib.import_module(f".{name}", __package__) for name in HOMES[script].split()]
    found = ChainMap(*map(vars, homes))
    for name in MOVED[script].split():
        names.setdefault(name.split("=")[0], found[name.split("=")[-1]])
    if script == "train":
        may_be_zero = [f.name for f in fields(names["Settings"]) if f.metadata.get("zero")]
        names.setdefault("MAY_BE_ZERO", " ".join(may_be_zero))
        for name, member in vars(names["OldNames"]).items():  # an older copy does not inherit them
            if not issubclass(names["Run"], names["OldNames"]) and name not in vars(names["Run"]):
                setattr(names["Run"], name, member)
        launch, train = names["launch"], names["train"]
        names.setdefault("command", lambda s, kind=names["Run"]: launch(s, kind, train))


def translate_sentences(
    sentences: list[str], *, translator: Any, to: str | None, beam: int
) -> list[str]:
    return translator.translate_sentences(sentences, to=to, beam=beam)
