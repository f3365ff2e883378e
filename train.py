"""Train a translator on parallel text. The same command again resumes."""

import argparse
import contextlib
import copy
import functools
import hashlib
import inspect
import io
import json
import math
import os
import re
import shutil
import signal
import subprocess
import sys
import time
from array import array
from collections import Counter
from collections.abc import Iterator
from dataclasses import asdict, dataclass, field, fields, replace
from datetime import datetime, timedelta
from pathlib import Path
from typing import Any

import datasets
import filelock  # comes with torch
import torch
from tokenizers import Regex, Tokenizer, decoders, models, normalizers, pre_tokenizers, trainers
from torch import Tensor
from torch.nn.attention import SDPBackend, sdpa_kernel

import transformer as tf
import translate
from translate import TO_SOURCE, TO_TARGET, Translator, load_file, load_tokenizer, plain

try:
    import sacrebleu
except ImportError:
    sacrebleu = None  # type: ignore[assignment]

# ==================================================================================================
# Settings. Then come the data and the training; to see the algorithm first, read Run.step().
# ==================================================================================================


@dataclass(frozen=True, kw_only=True)
class Settings(tf.Config):
    """Each field, Config's too, is a flag; its comment is its help, under the heading above it."""

    # what to train
    source: str = "en"  # language to translate from
    target: str = "es"  # language to translate into
    both_directions: bool = False  # learn the way back too, in the same model
    data: str = "Helsinki-NLP/opus-100"  # a name on the Hub, or a folder in its layout
    out: str = ""  # the run folder (default: runs/SOURCE-TARGET)
    preset: str = ""  # size and recipe (default: small on a CPU, base on a GPU)
    device: str = "auto"  # auto takes cuda, else mps, else cpu
    wandb: bool = False  # send the log to Weights & Biases too
    # budget (give one)
    hours: float = 8  # hours of training
    minutes: float = 0  # minutes of training
    epochs: float = 0  # passes over the training pairs
    steps: int = 0  # updates of the weights
    # data
    max_pairs: int = 0  # read only the first N training pairs
    max_length: int = 128  # drop training pairs with more tokens than this on a side
    eval_sentences: int = 500  # validation sentences used at each evaluation
    # recipe
    batch_tokens: int = 4096  # tokens in a batch, with padding; sets the memory needed
    accumulate: int = 2  # batches in one update
    optimizer: str = "muon"  # muon is for the blocks' matrices, and leaves the rest to Adam
    lr: float = 1e-3  # Adam's peak learning rate
    muon_lr: float = 4e-3  # Muon's peak learning rate
    momentum: float = 0.95  # share of Muon's running average that survives an update
    weight_decay: float = 0.025  # shrinks matrices by this times their learning rate, each update
    warmup: float = 0.03  # share of the budget in which the learning rate rises
    decay: float = 0.7  # share of the budget in which it falls
    noam_warmup: int = 0  # follow the paper's schedule instead, with this many warm-up steps
    zero_init: bool = True  # start every sublayer's output matrix at zero
    label_smoothing: float = 0.1  # share of the wanted probability that is spread over all tokens
    clip: float = 1.0  # largest gradient norm; 0 for no limit
    seed: int = 0  # fixes the first weights, the order of batches, and dropout


# fmt: off
PRESETS: dict[str, dict[str, Any]] = {
    "smoke": dict(vocab_size=500, d_model=64, d_ff=128, heads=2, encoder_layers=2, decoder_layers=2,
                  dropout=0.0, batch_tokens=1024, accumulate=1, lr=6e-3, muon_lr=0.01, steps=300,
                  data=str(Path(__file__).parent / "starter" / "toy"), out="runs/smoke"),
    "tiny":  dict(vocab_size=4000, d_model=128, d_ff=512, heads=4, encoder_layers=3,
                  decoder_layers=2, dropout=0.0, batch_tokens=1536, accumulate=1, lr=6e-3,
                  muon_lr=0.015, decay=0.5),
    "small": dict(vocab_size=6000, d_model=256, d_ff=1024, heads=4, encoder_layers=5,
                  decoder_layers=3, dropout=0.0, batch_tokens=1024, accumulate=1, lr=3e-3,
                  muon_lr=7e-3),
    "base":  dict(vocab_size=16_000, d_model=384, d_ff=1536, heads=6, decoder_layers=3),
    "paper": dict(pre_norm=False, batch_tokens=5000, accumulate=5, optimizer="adam", clip=0.0,
                  noam_warmup=4000, weight_decay=0.0, zero_init=False),
}
# fmt: on
CHOICES = dict(preset=[*PRESETS], device=["auto", "cpu", "mps", "cuda"], optimizer=["muon", "adam"])
BUDGETS = ["steps", "epochs", "minutes", "hours"]
MAY_BE_ZERO = "kv_heads dropout max_pairs weight_decay noam_warmup label_smoothing clip seed"
FIXED = [f.name for f in fields(tf.Config) if f.name != "dropout"]  # cannot change within a run
FIXED += "source target both_directions max_pairs max_length eval_sentences optimizer".split()
EXAMPLES = """A flag wins over the preset; docs/training.md lists the presets. Examples:
  python train.py                              English to Spanish on OPUS-100, for 8 hours
  python train.py --preset smoke               a toy corpus, with no network, in a minute
  python train.py --source de --target en --minutes 30"""


def parse_flags(argv: list[str] | None = None) -> dict[str, Any]:
    """The flags that were given."""
    parser = argparse.ArgumentParser(
        description=__doc__,
        epilog=EXAMPLES,
        usage="%(prog)s [flags]",
        formatter_class=argparse.RawDescriptionHelpFormatter,
    )
    source = inspect.getsource(Settings) + "    # model\n" + inspect.getsource(tf.Config)
    for name, kind, text in re.findall(r"^    (?:(\w+): (\w+) = .*?  )?# (.*)", source, re.M):
        if not name:
            group = parser.add_argument_group(text)
            continue
        if default := getattr(Settings, name):
            text += f" (default: {'by preset' if name in PRESETS['small'] else default})"
        options: dict[str, Any] = {"action": argparse.BooleanOptionalAction}
        if kind != "bool":
            options = {"type": {"int": int, "float": float}.get(kind), "choices": CHOICES.get(name)}
        group.add_argument("--" + name.replace("_", "-"), help=text, **options)
    flags = {name: v for name, v in vars(parser.parse_args(argv)).items() if v is not None}
    if len(flags.keys() & BUDGETS) > 1:
        parser.error("give only one of --hours, --minutes, --epochs and --steps")
    for name, value in flags.items():
        limit = 1 if name in ("dropout", "label_smoothing", "momentum") else 2**31
        if type(value) in (int, float) and not 0 <= value < limit:
            parser.error(f"--{name.replace('_', '-')} must be at least 0 and below {limit}")
        if value == 0 and value is not False and name not in MAY_BE_ZERO.split():
            parser.error(f"--{name.replace('_', '-')} must be above 0")
    return flags


def make_settings(flags: dict[str, Any]) -> Settings:
    """Flags win over the preset, and the preset over the defaults."""
    asked = Settings(**PRESETS.get(flags.get("preset", ""), {}) | flags)
    out = asked.out or f"runs/{asked.source}-{asked.target}" + "-both" * asked.both_directions
    preset = asked.preset or ("small" if tf.pick_device(asked.device).type == "cpu" else "base")
    if not asked.preset and Path(out, "resume.pt").exists():  # it may come from another device
        preset = load_file(Path(out, "resume.pt"))["settings"]["preset"]
    if flags.keys() & BUDGETS:
        flags = dict.fromkeys(BUDGETS, 0) | flags
    s = replace(Settings(**PRESETS[preset] | flags), out=out, preset=preset)
    if s.d_model % s.heads or s.heads % (s.kv_heads or 1):
        raise ValueError("--heads must divide --d-model, and --kv-heads must divide --heads")
    if s.source == s.target:
        raise ValueError("--source and --target must name different languages")
    return s


def say(text: str, end: str = "\n") -> None:
    """Print over the progress bar. A closed terminal must not stop us from saving."""
    wipe = "\r" + " " * (shutil.get_terminal_size().columns - 1) + "\r"
    with contextlib.suppress(OSError):
        print(wipe * sys.stdout.isatty() + text, end=end, flush=True)


# ==================================================================================================
# Data: text in two languages becomes one long row of token ids, on disk
# ==================================================================================================

Texts = list[tuple[str, str]]
CACHE_VERSION = 1  # raise it whenever the tokenizer, the filters or the cache's layout change


def load_splits(s: Settings) -> tuple[dict[str, datasets.Dataset], str]:
    """The corpus, and a stamp that changes when it does."""
    path, ways_out = Path(s.data), "\nUse --data FOLDER for a local corpus, or try --preset smoke."
    if path.is_file() or (path / f"train.{s.source}").exists():
        convert = f'python extras/prepare.py "{path}" --source {s.source} --target {s.target}'
        raise ValueError(f"convert {path} first, then use --data corpus:\n{convert} --out corpus")
    # For a folder, datasets reuses its cache even if the files have changed; so give it a new one.
    not_data = re.compile(r"^\.|\.pt$|\.tmp$|^log\.jsonl$")  # a run may live beside its corpus
    files = sorted(f for f in path.rglob("*") if f.is_file() and not not_data.search(f.name))
    stamp = str([(f.resolve(), f.stat().st_size, f.stat().st_mtime_ns) for f in files])
    cache = str(cache_folder(stamp)) if path.is_dir() else None
    for languages in sorted([(s.source, s.target), (s.target, s.source)]):  # OPUS has only "de-en"
        try:
            splits = dict(datasets.load_dataset(s.data, "-".join(languages), cache_dir=cache))
            break
        except (OSError, ValueError, datasets.exceptions.DatasetsError) as error:
            cause = f"cannot read {s.data}: {str(error.__cause__ or error).splitlines()[0]}"
            if "BuilderConfig" in str(error):
                known = ", ".join(re.findall(r"'(\S+)'", str(error).partition("Available")[2]))
                cause = f"{s.data} has no pair {s.source}-{s.target}; it has {known}"
                continue
            if isinstance(error, datasets.exceptions.DatasetNotFoundError):
                cause = f"{s.data} is neither a folder here nor a data set on the Hub"
            elif not path.is_dir():
                cause = f"cannot reach the Hub for {s.data}, and no folder here has that name"
            raise ValueError(cause + ways_out) from error
    else:
        raise ValueError(cause + ways_out)
    if "train" not in splits or "translation" not in splits["train"].column_names:
        raise ValueError(f"{s.data} has no train split of translations for this pair{ways_out}")
    if "validation" not in splits:  # these rows are then dropped from training, as held out
        splits["validation"] = spread(splits["train"], min(2000, len(splits["train"]) // 20 + 1))
    if 0 < s.max_pairs < len(splits["train"]):
        splits["train"] = splits["train"].select(range(s.max_pairs))
    return splits, stamp + str([split._fingerprint for split in splits.values()])


def cache_folder(key: str) -> Path:
    name = hashlib.sha256(key.encode()).hexdigest()[:20]
    return Path(datasets.config.HF_DATASETS_CACHE, "transformer-translator", name)


def spread(split: datasets.Dataset, count: int) -> datasets.Dataset:
    """At most `count` rows from all over a split, and always the same ones."""
    count = min(count, len(split))
    return split.select([index * len(split) // count for index in range(count)])


def texts(split: datasets.Dataset, s: Settings) -> Iterator[tuple[str, str]]:
    """A split's (source, target) pairs, read some thousands at a time."""
    for chunk in split.iter(5000):
        if not {s.source, s.target} <= set(chunk["translation"][0]):
            raise ValueError(f"the rows of {s.data} do not have both {s.source} and {s.target}")
        yield from ((row[s.source] or "", row[s.target] or "") for row in chunk["translation"])


def train_tokenizer(sentences: list[str], vocab_size: int) -> Tokenizer:
    """Byte-level BPE: start from the 256 bytes, and keep merging the most frequent neighbours.

    Common words end up as one token and rare ones as several, and no text is ever unknown.
    """
    tokenizer = Tokenizer(models.BPE())
    tokenizer.normalizer = normalizers.Prepend(" ")  # so the first word looks like any other
    # Merges stay inside a word (with its accents), a digit or a run of punctuation.
    words = Regex(r"[ ']?[\p{L}\p{M}]+| ?\p{N}| ?[^\s\p{L}\p{M}\p{N}]+")
    to_bytes = pre_tokenizers.ByteLevel(add_prefix_space=False, use_regex=False)
    split = pre_tokenizers.Split(words, "isolated")
    tokenizer.pre_tokenizer = pre_tokenizers.Sequence([split, to_bytes])
    tokenizer.decoder = decoders.Sequence([decoders.ByteLevel(), decoders.Strip(" ", 1, 0)])
    trainer = trainers.BpeTrainer(
        vocab_size=vocab_size,
        special_tokens=translate.SPECIAL_TOKENS,
        initial_alphabet=to_bytes.alphabet(),
        show_progress=False,
    )
    tokenizer.train_from_iterator(sentences, trainer)
    return load_tokenizer(tokenizer.to_str())


def habits(sentences: list[str]) -> dict[str, Any]:
    """How one language's sentences are written, so that translate.py can make its input conform."""
    inner_words = Counter(re.findall(r"(?<=[\w,] )\w+", "\n".join(sentences)))
    usual = {word.lower(): word for word, _ in reversed(inner_words.most_common(30_000))}
    stop = Counter(sentence[-1:] for sentence in sentences).most_common(1)[0][0]
    return {
        "spellings": {lower: word for lower, word in usual.items() if word != lower},  # "I", "Tom"
        "capital": 2 * sum(sentence[:1].isupper() for sentence in sentences) > len(sentences),
        "stop": stop if stop in ".。।" else "",
    }


def write_cache(splits: dict[str, datasets.Dataset], s: Settings, folder: Path) -> None:
    """Train the tokenizer; then filter and encode the training pairs, straight to disk."""
    sample = [(plain(a), plain(b)) for a, b in texts(spread(splits["train"], 100_000), s)]
    tokenizer = train_tokenizer([text[:2000] for pair in sample for text in pair], s.vocab_size)
    # No token crosses a space, so a word need be encoded only once. That is several times faster.
    word_ids = functools.lru_cache(2**18)(lambda word: tokenizer.encode(word).ids)
    held = [pair for name in splits if name != "train" for pair in texts(splits[name], s)]
    held_out = [{plain(pair[side]).lower() for pair in held} for side in (0, 1)]
    dropped: Counter[str] = Counter()
    lengths, digest = array("i"), hashlib.sha256(str(held).encode())
    with open(folder / "ids.bin", "wb") as file:
        for a, b in ((plain(a), plain(b)) for a, b in texts(splits["train"], s)):
            a_ids, b_ids = ([t for word in x.split() for t in word_ids(word)] for x in (a, b))
            short, long = sorted([len(a_ids) + 1, len(b_ids) + 1])  # with EOS
            if not a or not b:
                dropped["empty"] += 1
            elif long > s.max_length:
                dropped["too long"] += 1
            elif long > 2 * short + 10:  # most likely not translations of each other
                dropped["mismatched in length"] += 1
            elif a.lower() in held_out[0] or (s.both_directions and b.lower() in held_out[1]):
                dropped["held out"] += 1
            else:  # each sentence starts with the tag that asks for the other one
                ids = array("i", [TO_TARGET, *a_ids, tf.EOS, TO_SOURCE, *b_ids, tf.EOS])
                file.write(ids)
                digest.update(ids)
                lengths.extend([len(a_ids) + 2, len(b_ids) + 2])
    if not lengths:
        raise ValueError(f"no training pair is left; dropped: {dict(dropped)}")
    languages = enumerate([s.source, s.target])
    facts = {
        "lengths": torch.frombuffer(lengths, dtype=torch.int32).view(-1, 2),
        "dropped": dict(dropped),
        "digest": digest.hexdigest(),  # tells one corpus from another, wherever it is stored
        "tokenizer": tokenizer.to_str(),
        "habits": {name: habits([pair[side] for pair in sample]) for side, name in languages},
    }
    save(facts, folder / "facts.pt")


class Pairs:
    """Encoded pairs, cut on demand out of one row of ids, which may be a mapped file."""

    def __init__(self, ids: Tensor, lengths: Tensor, both_directions: bool) -> None:
        starts = lengths.flatten().cumsum(0).view(-1, 2) - lengths  # [pairs, 2], like lengths
        if both_directions:  # every pair again, the other way round
            starts, lengths = (torch.cat([x, x.flip(1)]) for x in (starts, lengths))
        skip_tag = lengths.new_tensor([not both_directions, True])  # in a source, in a target
        self.ids, self.starts, self.lengths = ids, starts.add_(skip_tag), lengths - skip_tag

    def batch(self, rows: Tensor, device: torch.device) -> list[Tensor]:
        """Source [B, S] and target [B, T], padded to their longest; on MPS, to the bucket."""
        starts, lengths, sides = self.starts[rows], self.lengths[rows], []
        widths = lengths.amax(dim=0).tolist()
        if device.type == "mps":
            widths = [tf.bucket_width(max(widths))] * 2
        for side, width in enumerate(widths):
            offsets = torch.arange(width)
            real = offsets < lengths[:, side, None]
            tokens = self.ids[(starts[:, side, None] + offsets) * real].long().where(real, tf.PAD)
            cuda = device.type == "cuda"  # copying without waiting is safe only there
            sides.append((tokens.pin_memory() if cuda else tokens).to(device, non_blocking=cuda))
        return sides


def load_corpus(s: Settings) -> tuple[dict[str, datasets.Dataset], Pairs, dict[str, Any]]:
    """The text, the encoded training pairs, and write_cache()'s facts. Encodes only once."""
    splits, stamp = load_splits(s)
    recipe = CACHE_VERSION, s.source, s.target, s.both_directions, s.vocab_size, s.max_length
    folder = cache_folder(f"{stamp} {recipe} {s.max_pairs}")
    folder.mkdir(parents=True, exist_ok=True)
    with filelock.FileLock(folder / ".lock"):  # another run may be encoding the same corpus
        if not (folder / "facts.pt").exists():  # it is written last
            say(f"Training a tokenizer and encoding {len(splits['train']):,} pairs (only once) ...")
            write_cache(splits, s, folder)
    facts = torch.load(folder / "facts.pt", weights_only=True)
    lengths = facts.pop("lengths")
    ids = torch.from_file(str(folder / "ids.bin"), size=int(lengths.sum()), dtype=torch.int32)
    dropped = ", ".join(f"{count:,} {why}" for why, count in sorted(facts["dropped"].items()))
    say(f"{len(lengths):,} training pairs; dropped: {dropped or 'none'}")
    return splits, Pairs(ids, lengths, s.both_directions), facts


# ==================================================================================================
# Training
# ==================================================================================================

SAVE_EVERY = 240  # seconds
BLEU_TOKENS = {"zh": "zh", "ja": "char", "th": "char"}  # languages with no spaces between words
OUT_OF_MEMORY = re.compile("out of memory|Invalid buffer size|allocate memory|not enough memory")
NOT_FINITE = "the loss is no longer finite; the last good files are kept. Lower --lr and --muon-lr"


def save(contents: dict[str, Any], path: Path) -> None:
    """Write beside the file, then rename: a crash or a full disk leaves the old one whole."""
    buffer, draft = io.BytesIO(), path.with_suffix(".tmp")
    torch.save(contents, buffer)
    try:
        with open(draft, "wb") as file:
            file.write(buffer.getbuffer())
            file.flush()
            os.fsync(file.fileno())
        os.replace(draft, path)
    except OSError as error:
        draft.unlink(missing_ok=True)
        raise OSError(f"cannot save {path}: {error.strerror}. Earlier files are whole.") from error


def score(translator: Translator, pairs: Texts, to: str, beam: int) -> tuple[Texts, dict[str, Any]]:
    """Translate the first of each pair: sources with their translations, and sacreBLEU's scores."""
    sources, references = zip(*pairs, strict=True)
    outputs = translator.translate_sentences(sources, to=to, beam=beam)
    scores: dict[str, Any] = {}
    if sacrebleu:
        bleu = sacrebleu.BLEU(force=True, tokenize=BLEU_TOKENS.get(to))
        scores["bleu"] = bleu.corpus_score(outputs, [references]).score
        scores["chrf"] = sacrebleu.CHRF().corpus_score(outputs, [references]).score
        scores["signature"] = str(bleu.get_signature())
    return list(zip(sources, outputs, strict=True)), scores


@dataclass
class State:
    """Where a run stands. With the weights and the optimizers, it is all that resuming needs."""

    steps: int = 0
    epochs: float = 0
    seconds: float = 0
    unit: str = "steps"  # the budget lasts while this field goes from `start` to `end`
    start: float = 0
    end: float = 0
    best: dict[str, float] = field(default_factory=dict)  # validation scores of model.pt
    next_evaluation: dict[str, float] = field(default_factory=dict)  # when these fields get there
    out_of_memory: list[int] = field(default_factory=list)  # the steps at which it happened
    log_size: int = 0
    finished: bool = False
    id: str = field(default_factory=lambda: os.urandom(8).hex())  # the run's, at Weights & Biases

    def progress(self) -> float:
        return min(1.0, (getattr(self, self.unit) - self.start) / (self.end - self.start))

    def evaluation_is_due(self) -> bool:
        reached = (getattr(self, name) >= at for name, at in self.next_evaluation.items())
        return all(reached) and self.progress() < 1  # the last one comes after the loop

    def set_budget(self, s: Settings) -> None:
        """A new budget starts the schedule again, from where the run stands."""
        name = next(name for name in BUDGETS if getattr(s, name))
        unit, size = {"minutes": ("seconds", 60), "hours": ("seconds", 3600)}.get(name, (name, 1))
        spent, end = getattr(self, unit), getattr(s, name) * size
        if (unit, end) == (self.unit, self.end) or (spent >= end and self.finished):
            return
        if spent >= end:
            raise ValueError(f"{s.out} has already spent that budget; give it a larger one")
        self.unit, self.start, self.end, self.finished = unit, spent, end, False


class Run:
    """A model in training, with its data, its optimizers and its folder."""

    patience = 4  # so many of any 100 steps may run out of memory

    def __init__(self, s: Settings) -> None:
        self.settings, self.folder, self.device = s, Path(s.out), tf.pick_device(s.device)
        saved = self.open_folder()
        self.splits, self.pairs, self.facts = load_corpus(s)
        if saved and saved["digest"] != self.facts["digest"]:
            raise ValueError(f"{s.out} holds a run on other data; give this one another --out")
        self.tokenizer = load_tokenizer(self.facts["tokenizer"])
        shape = {f.name: getattr(s, f.name) for f in fields(tf.Config)}
        shape["vocab_size"] = self.tokenizer.get_vocab_size()  # a small corpus may not fill it
        torch.manual_seed(s.seed)
        self.model = self.make_model(tf.Config(**shape)).to(self.device)
        self.optimizers = self.make_optimizers()
        self.precision = tf.pick_precision(self.device)
        self.scaler = torch.amp.GradScaler(enabled=self.precision == torch.float16)
        if saved:
            self.model.load_state_dict(saved["weights"])
            for optimizer, state in zip(self.optimizers, saved["optimizers"], strict=True):
                optimizer.load_state_dict(optimizer.state_dict() | {"state": state})
        self.state = State(**saved.get("state", {}))
        self.state.set_budget(s)
        self.batches = self.deal(int(self.state.epochs))
        # These two stay on the device, since reading a number makes the host wait for a GPU.
        self.totals = torch.zeros(3, device=self.device)  # see backward(); since the last log row
        self.bad_steps = torch.zeros((), device=self.device)  # non-finite ones in a row
        self.at_start = self.at_log = self.at_save = copy.copy(self.state)
        self.figures = ""
        self.signals: list[int] = []  # see catch_signals()
        self.wandb: Any = None

    def open_folder(self) -> dict[str, Any]:
        """What resume.pt holds, if there is one, and if it is this run's."""
        if not (self.folder / "resume.pt").exists():
            if (self.folder / "model.pt").exists() or (self.folder / "log.jsonl").exists():
                raise ValueError(f"{self.folder} holds a run with no resume.pt; use another --out")
            return {}
        saved = load_file(self.folder / "resume.pt")
        for name in FIXED:
            if (old := saved["settings"][name]) != (new := getattr(self.settings, name)):
                cause = f"{self.folder} holds a run whose {name} is {old}, not {new}"
                raise ValueError(f"{cause}; repeat its command, or give this one another --out")
        return saved

    def make_model(self, config: tf.Config) -> tf.Transformer:
        model = tf.Transformer(config)
        if self.settings.zero_init:
            for name, parameter in model.named_parameters():
                if ".output." in name:  # blocks begin by changing nothing, not by adding noise
                    torch.nn.init.zeros_(parameter)
            # A token then meets its own row of the table unchanged, and predicts itself: the wider
            # the model, the more firmly. A fainter table leaves less of that to unlearn.
            model.embedding.table.data *= min(1, 128 / config.d_model)
        return model

    def make_optimizers(self) -> list[torch.optim.Optimizer]:
        s, named = self.settings, list(self.model.named_parameters())
        matrices = [p for name, p in named if p.ndim == 2 and "embedding" not in name]
        others = [p for name, p in named if p.ndim != 2 or "embedding" in name]
        fused = self.device.type != "mps"  # there the fused kernel is still a prototype
        adam = torch.optim.AdamW(others, s.lr, (0.9, 0.98), eps=1e-9, weight_decay=0, fused=fused)
        if s.optimizer == "adam":
            adam.add_param_group({"params": matrices, "weight_decay": s.weight_decay})
            return [adam]
        muon = tf.Muon(matrices, lr=s.muon_lr, momentum=s.momentum, weight_decay=s.weight_decay)
        return [adam, muon]

    # --- One step ---

    def step(self) -> None:
        """One update of the weights. A rare lack of memory only skips its batches."""
        s, state = self.settings, self.state
        torch.manual_seed(s.seed * 1_000_003 + state.steps)  # a resumed run gets the same dropout
        self.set_learning_rates()
        try:
            totals = self.backward([self.next_batch() for _ in range(s.accumulate)])
        except RuntimeError as error:
            recent = sum(step > state.steps - 100 for step in state.out_of_memory)
            if recent >= self.patience or not OUT_OF_MEMORY.search(str(error)):
                raise
            state.out_of_memory.append(state.steps)
            say(f"Out of memory: skipped a batch ({len(state.out_of_memory)} so far)")
        else:
            self.update(totals)
        self.model.zero_grad()
        state.steps += 1

    def should_stop(self) -> bool:
        return bool(self.signals)

    def set_learning_rates(self) -> None:
        s, step = self.settings, self.state.steps + 1
        share = max(0.01, tf.budget_schedule(self.state.progress(), warmup=s.warmup, decay=s.decay))
        if s.noam_warmup:
            share = tf.noam_schedule(step, d_model=s.d_model, warmup_steps=s.noam_warmup) / s.lr
        for optimizer in self.optimizers:
            for group in optimizer.param_groups:
                group["lr"] = share * optimizer.defaults["lr"]

    def deal(self, epoch: int) -> list[Tensor]:
        """An epoch's batches depend only on the seed, so a resumed run finds them again."""
        size, seed = self.settings.batch_tokens, self.settings.seed * 1_000_003 + epoch
        return tf.length_buckets(self.pairs.lengths, batch_tokens=size, seed=seed)

    def next_batch(self) -> Tensor:
        count = round(self.state.epochs * len(self.batches))  # every epoch has as many
        epoch, index = divmod(count, len(self.batches))
        if index == 0 and epoch > 0:
            self.batches = self.deal(epoch)
        self.state.epochs = (count + 1) / len(self.batches)
        return self.batches[index]

    @contextlib.contextmanager
    def autocast(self) -> Iterator[None]:
        """Matrix products in 16 bits where that is faster; the weights stay in 32."""
        half, kernels = self.precision != torch.float32, contextlib.ExitStack()
        if half and self.device.type == "cpu":  # there, fused attention's backward pass is slow
            kernels.enter_context(sdpa_kernel(SDPBackend.MATH))
            torch.backends.cuda.allow_fp16_bf16_reduction_math_sdp(True)  # or it would work in 32
        with kernels, torch.autocast(self.device.type, self.precision, half):
            yield

    def loss(self, model: tf.Transformer, source: Tensor, target: Tensor) -> tuple[Tensor, Tensor]:
        """Teacher forcing: the summed loss with label smoothing, and without."""
        x = model.decode(tf.shift_right(target), *model.encode(source))  # [B, T, D]
        table, smoothing = model.embedding.table, self.settings.label_smoothing
        return tf.ChunkedLoss.apply(x.flatten(0, 1), table, target.flatten(), smoothing)

    def backward(self, batches: list[Tensor]) -> Tensor:
        """Add up gradients as if the batches were one. Returns [loss, unsmoothed loss, tokens]."""
        tokens = sum(int(self.pairs.lengths[rows, 1].sum()) for rows in batches)
        totals = torch.zeros(2, device=self.device)
        for rows in batches:
            with self.autocast():
                losses = self.loss(self.model, *self.pairs.batch(rows, self.device))
            self.scaler.scale(losses[0] / tokens).backward()
            totals += torch.stack(losses).detach()
        return torch.nn.functional.pad(totals, (0, 1), value=tokens)

    def update(self, totals: Tensor) -> None:
        """Clip the gradients and follow them. Non-finite ones are zeroed first."""
        for optimizer in self.optimizers:
            self.scaler.unscale_(optimizer)
        norm = torch.nn.utils.clip_grad_norm_(self.model.parameters(), self.settings.clip or 1e30)
        bad = ~(norm + totals[0]).isfinite()  # an `if bad` would wait for the GPU at every step
        for parameter in self.model.parameters():
            parameter.grad.masked_fill_(bad, 0)  # type: ignore[union-attr]
        self.bad_steps = (self.bad_steps + 1) * bad
        self.totals += totals.masked_fill(bad, 0)
        with self.autocast():
            for optimizer in self.optimizers:
                optimizer.step()
        self.scaler.update()

    def rehearse(self) -> None:
        """Try a full batch of the longest pair, beside as much memory as the optimizers take."""
        pair = self.pairs.lengths.sum(dim=1).argmax()
        rows = max(1, self.settings.batch_tokens // int(self.pairs.lengths[pair].max()))
        _ballast = [torch.zeros(2, *p.shape, device=self.device) for p in self.model.parameters()]
        self.backward([pair.repeat(rows)])
        self.model.zero_grad()

    # --- Watching it learn ---

    def log(self, kind: str, **figures: Any) -> None:
        """Add a row to log.jsonl, in place of what a crash or a full disk left at its end."""
        state, path = self.state, self.folder / "log.jsonl"
        row = dict(kind=kind, step=state.steps, epochs=state.epochs, seconds=state.seconds)
        line = (json.dumps(row | figures) + "\n").encode()
        with contextlib.suppress(OSError):  # if the disk is full, the next save will say so
            with open(path, "ab") as file:
                size = file.truncate(min(state.log_size, path.stat().st_size))
                file.write(line)
            state.log_size = size + len(line)
        if self.wandb:
            if "samples" in figures:
                figures["samples"] = self.wandb.Table(["source", "output"], figures["samples"])
            panel = f"{kind} {figures.pop('direction', '')}".strip()
            self.wandb.log(row | {f"{panel}/{name}": value for name, value in figures.items()})

    def report(self) -> None:
        """Show the progress bar; every 1% of the budget, or 30 seconds, log new figures."""
        state, last, first, done = self.state, self.at_log, self.at_start, self.state.progress()
        seconds = state.seconds - last.seconds
        if due := last is first or done >= min(1, last.progress() + 0.01) or seconds >= 30:
            if self.bad_steps >= 20:  # a few are normal while an fp16 scaler finds its scale
                raise ValueError(NOT_FINITE)
            loss, unsmoothed, tokens = self.totals.tolist()
            self.totals, self.at_log = torch.zeros_like(self.totals), copy.copy(state)
            if tokens:
                loss, ppl = loss / tokens, math.exp(min(unsmoothed / tokens, 50))
                lr, speed = self.optimizers[-1].param_groups[0]["lr"], tokens / max(seconds, 1e-3)
                self.log("train", loss=loss, perplexity=ppl, lr=lr, tokens_per_second=speed)
                self.figures = f"loss {loss:.2f}  ppl {ppl:.4g}  lr {lr:.1e}  {speed:.0f} tokens/s"
        left = (state.seconds - first.seconds) * (1 - done) / max(done - first.progress(), 1e-9)
        line = f"{self.figures}  {timedelta(seconds=round(min(left, 1e9)))} left"
        if sys.stdout.isatty():
            bar = f"[{'#' * int(10 * done):10}] {done:.0%} {line}"
            say(bar[: shutil.get_terminal_size().columns - 1], end="")  # it must not wrap
        elif due:
            say(f"{done:4.0%}  step {state.steps}  {line}")

    def translator(self, model: tf.Transformer) -> Translator:
        """A copy of the model, for decoding. MPS would keep a graph for each shape: use the CPU."""
        s, lengths = self.settings, self.pairs.lengths[:, 0]
        model = copy.deepcopy(model).to("cpu" if self.device.type == "mps" else self.device).eval()
        targets = [s.target, s.source] if s.both_directions else [s.target]
        # Longer sentences than 99.9% of those in training are better translated in parts.
        practised = max(24, int((lengths.bincount().cumsum(0) < 0.999 * len(lengths)).sum()))
        return Translator(model, self.tokenizer, s.source, targets, practised, self.facts["habits"])

    def directions(self, split: datasets.Dataset) -> Iterator[tuple[str, str, Texts]]:
        """For each direction: its name, the language that it writes, and the split's pairs."""
        s, pairs = self.settings, list(texts(split, self.settings))
        yield f"{s.source}-{s.target}", s.target, pairs
        if s.both_directions:
            yield f"{s.target}-{s.source}", s.source, [(b, a) for a, b in pairs]

    @torch.no_grad()
    def validation_loss(self, translator: Translator, pairs: Texts, to: str) -> float:
        """The unsmoothed loss per token: the logarithm of the perplexity."""
        sources = [translator.encode(a, to) for a, _ in pairs]
        targets = [[*self.tokenizer.encode(plain(b)).ids, tf.EOS] for _, b in pairs]
        lengths = torch.tensor([[len(a), len(b)] for a, b in zip(sources, targets, strict=True)])
        total = 0.0
        for rows in tf.length_buckets(lengths, batch_tokens=self.settings.batch_tokens, seed=0):
            batch = [translator.pad([side[row] for row in rows]) for side in (sources, targets)]
            total += self.loss(translator.model, *batch)[1].item()
        if not math.isfinite(total):
            raise ValueError(NOT_FINITE)
        return total / int(lengths[:, 1].sum())

    def evaluate(self) -> None:
        """Score some validation sentences, show a few, and keep the model if it is the best yet."""
        state, began, translator = self.state, time.monotonic(), self.translator(self.model)
        sample = spread(self.splits["validation"], self.settings.eval_sentences)
        scores: Any = Counter()  # summed over the directions; higher is better
        for name, to, pairs in self.directions(sample):
            loss = self.validation_loss(translator, pairs, to)
            outputs, found = score(translator, pairs, to, beam=1)
            shown = sorted(outputs, key=lambda pair: not 15 < len(pair[0]) < 60)[:3]
            self.log("validation", direction=name, validation_loss=loss, samples=shown, **found)
            bleu = f", greedy BLEU {found['bleu']:.1f}" if found else ""
            say(f"Validation {name} at step {state.steps}: loss {loss:.3f}{bleu}")
            say("\n".join(f"    {source[:60]!r} -> {output[:80]!r}" for source, output in shown))
            scores.update({"bleu": found["bleu"], "loss": -loss} if found else {"loss": -loss})
        self.plan_evaluation(len(sample) * len(translator.targets), time.monotonic() - began)
        known = [name for name in scores if name in state.best]
        if [scores[name] for name in known] >= [state.best[name] for name in known]:
            facts = {name: getattr(translator, name) for name in translate.MODEL_FACTS}
            self.save("model.pt", tokenizer=self.facts["tokenizer"], **facts)
            state.best = dict(scores)
        if self.device.type == "mps":
            torch.mps.empty_cache()

    def plan_evaluation(self, sentences: int, seconds: float) -> None:
        """Evaluate often at first, then every 5% of the budget; but train 25 times as much."""
        state, spent = self.state, getattr(self.state, self.state.unit)
        plan = {"seconds": state.seconds + 25 * seconds}
        if state.unit != "seconds" and self.device.type == "cpu":  # the clock would not repeat
            plan = {"epochs": state.epochs + 50 * sentences / len(self.pairs.lengths)}
        later = spent + min(spent, (state.end - state.start) / 20)
        state.next_evaluation = plan | {state.unit: max(later, plan.get(state.unit, 0))}

    def test(self) -> None:
        """Score the best model on the whole test split, with translate.py's default search."""
        split, best = "test" if "test" in self.splits else "validation", copy.deepcopy(self.model)
        best.load_state_dict(load_file(self.folder / "model.pt")["weights"])
        translator = self.translator(best)
        for name, to, pairs in self.directions(self.splits[split]):
            _, found = score(translator, pairs, to, translate.BEAM)
            self.log("final", direction=name, split=split, **found)
            say(f"{split.title()} {name}: BLEU {found['bleu']:.2f}, chrF {found['chrf']:.2f}")
            say(f"    {len(pairs):,} sentences, beam {translate.BEAM}, {found['signature']}")

    # --- Saving ---

    def save(self, name: str, **contents: Any) -> None:
        probe = torch.full((1, 2), tf.EOS, device=self.device)
        if not self.model(probe, probe).isfinite().all():  # every weight takes part in this
            raise ValueError(NOT_FINITE)
        weights = {name: tensor.cpu() for name, tensor in self.model.state_dict().items()}
        settings = asdict(self.settings) | {"data": Path(self.settings.data).name, "out": ""}
        contents |= dict(config=asdict(self.model.config), settings=settings, weights=weights)
        save({"format": translate.FORMAT, **contents}, self.folder / name)

    def checkpoint(self) -> None:
        self.at_save = copy.copy(self.state)
        optimizers = [optimizer.state_dict()["state"] for optimizer in self.optimizers]
        state, digest = asdict(self.state), self.facts["digest"]
        self.save("resume.pt", state=state, optimizers=optimizers, digest=digest)


def train(run: Run) -> None:
    """Step until the budget is spent, and now and then evaluate and save."""
    state = run.state
    run.rehearse()  # whatever can fail should fail now, not at three in the morning
    run.checkpoint()
    if not state.best:
        run.evaluate()
        run.checkpoint()

    zero = time.monotonic() - state.seconds  # this clock stands still while the machine sleeps
    while state.progress() < 1:
        run.step()  # forward, loss, backward, update
        state.seconds = time.monotonic() - zero
        stop = run.should_stop()
        run.report()
        try:
            if due := state.evaluation_is_due():
                run.evaluate()
            if due or state.seconds - run.at_save.seconds > SAVE_EVERY:
                run.checkpoint()
        except OSError as error:  # the disk may have room again next time
            say(f"warning: {error} Training goes on.")
        if stop:
            run.checkpoint()
            say(f"Stopped at step {state.steps} and saved. The same command again goes on.")
            sys.exit(128 + run.signals[0])

    run.checkpoint()
    signal.signal(signal.SIGINT, signal.default_int_handler)  # all is saved: Ctrl-C may just quit
    run.evaluate()
    if sacrebleu:
        run.test()
    state.finished = True
    run.checkpoint()


def announce(run: Run) -> None:
    """Say what is about to happen, and get a Mac ready for the night."""
    s, state = run.settings, run.state
    size = sum(parameter.numel() for parameter in run.model.parameters())
    say(f"Preset {s.preset}: {size:,} parameters, on {run.device} in {str(run.precision)[6:]}")
    end = f"when {state.unit} = {state.end:g}; see the time left below"
    if state.unit == "seconds":
        end = f"{datetime.now() + timedelta(seconds=state.end - state.seconds):on %A at %H:%M}"
    say(f"{'Resuming' if state.steps else 'Starting'} {s.out} at step {state.steps}; it ends {end}")
    if not sacrebleu:
        say("Without sacrebleu (pip install sacrebleu), validation loss picks the best model.")
    if run.device.type == "mps":
        torch.mps.set_per_process_memory_fraction(1.0)  # raise an error rather than swap
    if sys.platform == "darwin":
        subprocess.Popen(["caffeinate", "-i", "-w", str(os.getpid())])
        say("Idle sleep is held off: plug in and leave the lid open.")


def start_wandb(run: Run) -> None:
    try:
        import wandb

        about: Any = {"config": asdict(run.settings), "name": run.folder.name, "id": run.state.id}
        wandb.init(project="transformer-translator", resume="allow", **about)
    except Exception as error:
        raise ValueError(f'--wandb needs pip install ".[wandb]" and wandb login: {error}') from None
    wandb.define_metric("*", step_metric="step")
    run.wandb = wandb


def catch_signals(signals: list[int]) -> None:
    """From now on Ctrl-C, `kill` and a closed terminal only add to this list. nohup still works."""
    for number in signal.Signals:
        hangup = number.name == "SIGHUP" and signal.getsignal(number) != signal.SIG_IGN
        if hangup or number.name in ("SIGINT", "SIGTERM", "SIGBREAK"):
            signal.signal(number, lambda number, _: signals.append(number))


def command(s: Settings, kind: type[Run] = Run) -> None:
    if not sys.stderr.isatty():
        datasets.disable_progress_bars()
    Path(s.out).mkdir(parents=True, exist_ok=True)
    try:
        with filelock.FileLock(Path(s.out, ".lock"), timeout=0):  # the system frees it if we die
            run = kind(s)
            if run.state.finished:
                say(f"{s.out} has finished. To train it further, give it a larger budget.")
            else:
                announce(run)
                if s.wandb:
                    start_wandb(run)
                catch_signals(run.signals)
                train(run)
    except filelock.Timeout:
        raise ValueError(f"another trainer is using {s.out}; stop it or change --out") from None
    except RuntimeError as error:
        if not OUT_OF_MEMORY.search(str(error)):
            raise
        flags = f"--batch-tokens {s.batch_tokens // 2} --accumulate {s.accumulate * 2}"
        raise ValueError(f"out of memory; try again with {flags}") from error
    say(f'Next: python translate.py --model "{s.out}" "The house is big."')


def main(kind: type[Run] = Run) -> None:
    translate.run_command(lambda: command(make_settings(parse_flags()), kind))


if __name__ == "__main__":
    main()
