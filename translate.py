"""Translate text with a trained model.

    python translate.py "The house is big."
    python translate.py --model runs/en-es < english.txt > spanish.txt

From Python: Translator.load("runs/en-es").translate(["The house is big."])
"""

import argparse
import io
import os
import re
import sys
import unicodedata
import zipfile
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any, BinaryIO

import torch
from tokenizers import Tokenizer

import transformer as tf

FORMAT = 1  # of model.pt and resume.pt; docs/run-folder.md describes both
MODEL_FACTS = "source", "targets", "max_length", "habits"  # saved as they are: see Translator
STARTER = Path(__file__).parent / "starter" / "model.pt"
BEAM = 4
MAX_LINE = 100_000  # characters
SPECIAL_TOKENS = ["[PAD]", "[BOS]", "[EOS]", "[TO TARGET]", "[TO SOURCE]"]  # ids 0 to 4
TAGS = TO_TARGET, TO_SOURCE = 3, 4  # a model of both directions is told which one is wanted
Habits = dict[str, Any]  # how a language was written in the training text: see conform()

# Text is cut at these, and they pass through untranslated.
ABBREVIATIONS = "mr mrs ms dr dra prof sr sra srta st jr mt vs fig ud uds mme nr inc ltd".split()
NOT_ABBREVIATED = "".join(rf"(?<!\b{word}\.)" for word in [*ABBREVIATIONS, r"(?-i:[A-HJ-Z])"])
SEPARATORS = re.compile(
    rf"""( (?<=[.!?]) (?<!\.\.) (?<!\.[a-z]\.) {NOT_ABBREVIATED} \s+   # a stop; not "e.g." or "Dr."
    | (?: (?<=[.!?]["'”»)]) | (?<=\.\.\.) | (?<=…) ) \s+ (?-i:(?![\sa-z]))  # "Go." He went.
    | (?<=[。！？।]) (?![」』”]) | [\t\n\v\f\r\x85\u2028\u2029]+ | ^\ *[-*•>\#]+\s  # also bullets
    | \b(?:https?://|www\.) \S*[\w/] | (?<![\w.+-]) [\w.+-]+@[\w.-]*\w  # web and mail addresses
    | (?: [\u2600-\u27bf\u2b00-\u2bff\U0001f000-\U0001faff] [\ufe0f\u200d]* )+ )  # emoji""",
    re.VERBOSE | re.IGNORECASE | re.MULTILINE,
)
LOOP = re.compile(r"\b([^\W\d]+(?:\W+\w+){0,3}?)(?:\W+\1\b){2,}", re.IGNORECASE)  # "no, no, no"


def plain(text: str) -> str:
    """The one spelling that the model sees: composed accents, straight apostrophes, one space."""
    return " ".join(unicodedata.normalize("NFC", text).replace("’", "'").replace("‘", "'").split())


def load_tokenizer(saved: str) -> Tokenizer:
    tokenizer = Tokenizer.from_str(saved)
    tokenizer.encode_special_tokens = True  # a typed "[EOS]" is text; saving forgets this switch
    return tokenizer


def load_file(path: Path) -> dict[str, Any]:
    """Read model.pt or resume.pt. With weights_only, a file cannot run code."""
    try:
        with zipfile.ZipFile(path) as archive:
            if archive.testzip():  # torch.load does not look at the checksums
                raise zipfile.BadZipFile
        saved: dict[str, Any] = torch.load(path, map_location="cpu", weights_only=True)
        newer = saved["format"] > FORMAT
    except OSError:
        raise
    except Exception as error:
        raise ValueError(f"{path} is damaged or not from train.py; use another copy") from error
    if newer:
        raise ValueError(f"{path} comes from a newer version of this program; please update")
    return saved


@dataclass
class Translator:
    model: tf.Transformer
    tokenizer: Tokenizer
    source: str  # the language that the run translated from
    targets: list[str]  # the languages that it writes: the run's target, and perhaps its source
    max_length: int  # in tokens; it has had next to no practice on longer sentences
    habits: dict[str, Habits]  # for each language that it reads

    @classmethod
    def load(cls, path: str | Path, device: str = "auto", *, half: bool = False) -> "Translator":
        """Load a model.pt, or the one in a run folder. `half` asks for 16 bits, if native."""
        path = Path(path) / "model.pt" if Path(path).is_dir() else Path(path)
        if not path.is_file():
            raise ValueError(f"there is no model at {path}; `python train.py` makes one")
        saved, place = load_file(path), tf.pick_device(device)
        if device == "auto" and place.type == "mps":  # it compiles and keeps a graph per shape,
            place = torch.device("cpu")  # and every step of decoding has a new shape
        try:
            model = tf.Transformer(tf.Config(**saved["config"]))
            model.load_state_dict(saved["weights"])
            facts = {name: saved[name] for name in MODEL_FACTS}
            tokenizer = load_tokenizer(saved["tokenizer"])
        except Exception as error:
            raise ValueError(f"{path} is not a whole model; use a run's model.pt") from error
        precision = tf.pick_precision(place) if half else torch.float32
        return cls(model.to(place, precision).eval(), tokenizer, **facts)

    def direction(self, to: str | None) -> int:
        """0 for the run's source into its target, 1 for the way back."""
        languages = [language.lower() for language in self.targets]
        if to is not None and to.lower() not in languages:
            raise ValueError(f"this model translates into {' and '.join(self.targets)}, not {to}")
        return 0 if to is None else languages.index(to.lower())

    def reads(self, to: str | None) -> str:
        return [self.source, *self.targets][self.direction(to)]

    def encode(self, sentence: str, to: str | None = None) -> list[int]:
        """The encoder's input: the direction's tag if there is a choice, the tokens, and EOS."""
        if re.search("[\udc80-\udcff]", sentence):  # how Python hands over undecodable bytes
            raise ValueError("the text is not UTF-8; set your terminal's encoding to UTF-8")
        tag = [TAGS[self.direction(to)]] if len(self.targets) > 1 else []
        return [*tag, *self.tokenizer.encode(plain(sentence)).ids, tf.EOS]

    def pad(self, rows: list[list[int]]) -> torch.Tensor:
        width, device = max(map(len, rows)), self.model.embedding.table.device
        return torch.tensor([row + [tf.PAD] * (width - len(row)) for row in rows], device=device)

    def search(self, source: torch.Tensor, beam: int) -> list[list[int]]:
        if beam == 1:
            return tf.greedy_search(self.model, source)
        return tf.beam_search(self.model, source, beam=beam)

    def translate_sentences(
        self, sentences: Sequence[str], *, to: str | None = None, beam: int = BEAM
    ) -> list[str]:
        """Translate each sentence whole, as it is. Everything reaches the model through here."""
        self.direction(to)
        if not 1 <= beam <= 100:
            raise ValueError(f"the beam must be from 1 to 100, not {beam}")
        ids = {i: self.encode(text, to) for i, text in enumerate(sentences) if text.strip()}
        waiting = sorted(ids, key=lambda i: len(ids[i]))  # similar lengths need little padding
        results = [""] * len(sentences)
        while waiting:
            size = max(1, min(512, 8192 // len(ids[waiting[-1]])) // beam)  # bounds the memory
            batch, waiting[-size:] = waiting[-size:], []
            outputs = self.search(self.pad([ids[i] for i in batch]), beam)
            for i, output in zip(batch, outputs, strict=True):
                results[i] = " ".join(self.tokenizer.decode(output).split())  # never a line break
        return results

    def translate(
        self, texts: Sequence[str], *, to: str | None = None, beam: int = BEAM
    ) -> list[str]:
        """Translate text as people write it: words, sentences or paragraphs."""
        if isinstance(texts, str):
            raise TypeError('translate takes a list of texts: translate(["..."])')
        if any(len(text) > MAX_LINE for text in texts):
            raise ValueError(f"a text has over {MAX_LINE:,} characters; split it into paragraphs")
        habits = self.habits[self.reads(to)]
        split = [list(self.split(text, habits)) for text in texts]
        pieces = [piece for parts in split for piece, is_language in parts if is_language]
        sentences = [conform(piece, **habits) for piece in pieces]
        outputs = self.translate_sentences(sentences, to=to, beam=beam)
        done = map(tidy, outputs, pieces)
        return ["".join(next(done) if is_language else p for p, is_language in s) for s in split]

    def split(self, text: str, habits: Habits) -> Iterator[tuple[str, bool]]:
        """Cut text into pieces that add up to it, and say for each whether it is language."""
        for index, piece in enumerate(SEPARATORS.split(text)):  # every other one is a separator
            if index % 2 or not any(map(str.isalpha, piece)):
                yield piece, False
            else:
                start, end = len(piece) - len(piece.lstrip(" \xa0,.;:")), len(piece.rstrip())
                yield piece[:start], False
                yield from self.halve(piece[start:end], habits)
                yield piece[end:], False

    def halve(self, sentence: str, habits: Habits) -> Iterator[tuple[str, bool]]:
        """Cut a sentence that is too long near its middle: after a clause, else after a word."""
        is_language = any(map(str.isalpha, sentence))
        length = len(self.encode(conform(sentence, **habits))) if is_language else 0
        if length <= self.max_length or len(sentence) < 4:
            yield sentence, is_language
            return
        middle, quarter = len(sentence) // 2, len(sentence) // 4
        for gap in r"(?<=[,;:])\s|(?<=[，、])", r"\s", "":
            if cuts := list(re.compile(gap).finditer(sentence, quarter, 3 * quarter)):
                break
        cut = min(cuts, key=lambda cut: abs(cut.start() - middle))
        yield from self.halve(sentence[: cut.start()], habits)
        yield cut.group(), False
        yield from self.halve(sentence[cut.end() :], habits)


def conform(sentence: str, *, spellings: dict[str, str], capital: bool, stop: str) -> str:
    """Write a sentence the way the training text was written. Anything else confuses a model."""
    sentence = plain(sentence)
    if sentence.isupper():
        sentence = re.sub(r"\w+", lambda word: spellings.get(word[0], word[0]), sentence.lower())
    if capital:
        sentence = re.sub(r"\w", lambda letter: letter[0].upper(), sentence, count=1)
    return sentence + stop if sentence[-1].isalnum() else sentence


def tidy(translation: str, original: str) -> str:
    """Take out what the original did not have: a final stop, or words that go round in circles."""
    if plain(original)[-1].isalnum():
        translation = translation.rstrip(".。। ") or original  # "the" alone may get only a stop
    return translation if LOOP.search(original) else LOOP.sub(r"\1", translation)


def read_lines(stream: BinaryIO) -> Iterator[list[str]]:
    """Lines in batches of bounded size; from a terminal, one by one. Only \\n ends a line."""
    batch: list[str] = []
    size = 0
    for number, data in enumerate(iter(lambda: stream.readline(4 * MAX_LINE + 8), b""), 1):
        line = data.decode("utf-8-sig", "surrogateescape").rstrip("\r\n")
        if len(line) > MAX_LINE or re.search("[\udc80-\udcff\0]", line):
            yield batch  # the lines before it still get their answers
            fault = f"has over {MAX_LINE:,} characters" if len(line) > MAX_LINE else "is not UTF-8"
            raise ValueError(f"line {number} {fault}; save the text as UTF-8, a paragraph a line")
        batch.append(line)
        size += len(data)
        if stream.isatty() or size > 100_000:
            yield batch
            batch, size = [], 0
    yield batch


def newest_model() -> Path:
    models = [path for path in Path("runs").glob("*/model.pt") if path.parent.name != "smoke"]
    path = max(models, key=os.path.getmtime, default=STARTER)
    starter = "the starter model, for short everyday sentences; python train.py trains a better one"
    print(f"Using {path if models else starter}", file=sys.stderr)
    return path


def run_command(command: Callable[[], None]) -> None:
    """Run a command so that it writes UTF-8, and a user's mistake ends without a traceback."""
    for stream in sys.stdout, sys.stderr:
        if isinstance(stream, io.TextIOWrapper):
            stream.reconfigure(encoding="utf-8", errors="replace")
    try:
        command()
    except BrokenPipeError:  # the reader has left, as `| head` does; let the last flush go nowhere
        os.dup2(os.open(os.devnull, os.O_WRONLY), sys.stdout.fileno())
    except KeyboardInterrupt:
        sys.exit(130)
    except (ValueError, OSError) as error:
        sys.exit(f"error: {error}")


def command() -> None:
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter
    )
    parser.add_argument("text", nargs="*", help="what to translate (default: standard input)")
    parser.add_argument("--model", help="a model.pt or run (default: the newest, or the starter)")
    parser.add_argument("--to", metavar="LANGUAGE", help="for a model of both directions")
    parser.add_argument("--beam", type=int, default=BEAM, help=f"1 is greedy (default: {BEAM})")
    parser.add_argument("--device", default="auto", choices=["auto", "cpu", "mps", "cuda"])
    parser.add_argument("--half", action="store_true", help="16 bits if native: fast, less exact")
    parser.add_argument("--raw", action="store_true", help="each line is one sentence, as it is")
    args = parser.parse_intermixed_args()
    translator = Translator.load(args.model or newest_model(), args.device, half=args.half)
    translate = translator.translate_sentences if args.raw else translator.translate
    translate([], to=args.to, beam=args.beam)  # a wrong flag should not wait for input
    for batch in [args.text] if args.text else read_lines(sys.stdin.buffer):
        for line in translate(batch, to=args.to, beam=args.beam):
            print(line, flush=True)


def main() -> None:
    run_command(command)


if __name__ == "__main__":
    main()
