"""A user's own corpus, saved in the ways that people save it."""

import csv
import io
from pathlib import Path
from unittest import mock

import pyarrow.parquet
import pytest

prepare = pytest.importorskip("extras.prepare")

PAIRS = [
    ("Hello, world; hello.", "Hola, mundo; hola."),
    ('"Go, she said.', '"Ve, dijo ella.'),
    ("None", "null"),
    ("007", "007"),
    ("It is English.", "Es inglés."),
]


def table(rows, separator="\t", end="\n"):
    if separator == "\t":
        return "".join("\t".join(row) + end for row in rows)
    text = io.StringIO()
    csv.writer(text, delimiter=separator, lineterminator=end).writerows(rows)
    return text.getvalue()


@pytest.fixture
def convert(run_main):
    """Write files, prepare them, and return one split's pairs."""

    def run(files, *flags, split="train"):
        for name, data in files.items():
            Path(name).write_bytes(data if isinstance(data, bytes) else data.encode())
        run_main(prepare, "." if "train.en" in files else name, "--out", "out", *flags)
        rows = pyarrow.parquet.read_table(f"out/en-es/{split}.parquet")["translation"].to_pylist()
        return [(row["en"], row["es"]) for row in rows]

    return run


@pytest.mark.parametrize("separator", ["\t", ",", ";"])
@pytest.mark.parametrize(
    "rows",
    [
        PAIRS,
        [("en", "es"), *PAIRS],
        [("ES", "En"), *(pair[::-1] for pair in PAIRS)],
        [("Español", "English text"), *(pair[::-1] for pair in PAIRS)],
        [("target", "source"), *(pair[::-1] for pair in PAIRS)],
        [("id", "es-MX", "note", "en_US"), *(("1", b, "fine", a) for a, b in PAIRS)],
        [("My corpus",), (), ("en", "es"), *PAIRS[:2], ("", ""), (), ("en", "es"), *PAIRS[2:], ()],
        [("My corpus", ""), *PAIRS],
        [(str(n), *pair, "") for n, pair in enumerate(PAIRS)],
    ],
)
def test_every_layout_gives_the_same_pairs(rows, separator, convert):
    assert convert({"a.txt": table(rows, separator)}) == PAIRS


@pytest.mark.parametrize(
    "data, flags",
    [
        ("\ufeff" + table([("en", "es"), *PAIRS], ";", "\r\n"), ""),
        (table(PAIRS, end="\r"), ""),
        (table(PAIRS).encode("cp1252"), "--encoding cp1252"),
        (table(PAIRS).encode("utf-16"), "--encoding utf-16"),
        (table([("b", "a"), *(pair[::-1] for pair in PAIRS)]), "--columns A b"),
        (table([("by", b, a) for a, b in PAIRS]), "--columns 3 2"),
        (table([("", "English", "Galego"), *(("1", *pair) for pair in PAIRS)]), "--columns 2 3"),
        (table([("eng", "spa", *pair) for pair in PAIRS]), "--columns 3 4"),
        (table([*PAIRS, ("a", "b", "c"), ("d",)]), "--skip-ragged"),
    ],
)
def test_line_ends_encodings_and_flags(data, flags, convert):
    assert convert({"a.txt": data}, *flags.split()) == PAIRS


@pytest.mark.parametrize(
    "data, message",
    [
        (table(PAIRS).encode("cp1252"), "line 5.*--encoding"),
        (table(PAIRS).encode("utf-16-le"), "line 1.*--encoding"),
        ("en,es\nHi,Hola\nYes, please,Sí\n", "line 3 has 3 cells"),
        ('en,es\nHi,Hola\n"Go,Ve\nYes,Sí\n', "line 3: a quoted cell"),
        ("a\tb\tc\nd\te\tf\n", "line 1: 3 columns.*--columns 1 2"),
        ("en\tfr\nHi\tSalut\n", "line 1: the header.*does not name en and es"),
        ("id,es\n1,Hola\n", "line 1: the header.*does not name en and es"),
        ("en\tes\tes\na\tb\tc\n", "line 1: a heading stands twice"),
        ("Yes, sir;Sí\nNo, sir;No\n", "line 1: more than one separator.*--separator"),
        ("one column\n", "no two columns"),
        ("", "no two columns"),
        ("en\tes\n", "no train pairs"),
        ("a\tb\n" + "x" * 2_000_000, "line 2: over 1,000,000"),
    ],
    ids=range(13),
)
def test_what_is_ambiguous_names_the_cause_and_the_line(data, message, convert):
    with pytest.raises(SystemExit, match=message):
        convert({"a.txt": data})
    assert not list(Path().glob("out/*"))


@pytest.mark.parametrize(
    "data, english",
    [
        ('"Say ""no""."\tx\n"Go."\t"y"\n', ['Say "no".', '"Go."']),
        ('"en"\t"es"\n"Go."\t"y"\n', ["Go."]),
    ],
)
def test_a_spreadsheets_own_quoting_of_a_tsv_is_undone(data, english, convert):
    assert [a for a, _ in convert({"a.tsv": data})] == english


def test_aligned_files_stay_in_step(convert):
    english, spanish = "\ufeffa\rb\r\nc\u2028d\x85e\r\n\r\nf", "uno\ndos\ntres\ncuatro\n\n"
    files = {"train.en": english, "train.es": spanish, "test.en": "x\n\n", "test.es": "y\nz\n"}
    assert convert(files, split="test") == [("x", "y"), ("", "z")]  # held-out rows all stay
    rows = pyarrow.parquet.read_table("out/en-es/train.parquet")["translation"].to_pylist()
    assert [tuple(row.values()) for row in rows] == [
        ("a b", "uno"),
        ("c d e", "dos"),
        ("f", "cuatro"),
    ]


@pytest.mark.parametrize(
    "files, message",
    [
        ({"train.en": "a\nb\nc\n", "train.es": "a\nb\n"}, "has 3 lines but train.es has 2"),
        ({"train.en": "a\rb\r", "train.es": "a\rb\r"}, "lone CR"),
        ({"train.en": "a\n", "train.es": "a\n", "test.en": "a\n"}, "no test.es"),
    ],
)
def test_aligned_files_that_do_not_match_are_refused(files, message, convert):
    with pytest.raises(SystemExit, match=message):
        convert(files)


def test_it_shows_what_it_read_and_overwrites_nothing(run_main):
    Path("a.tsv").write_text(table(PAIRS), encoding="utf-8")
    printed = run_main(prepare, "a.tsv", "--out", "out")
    assert "train: 5 pairs" in printed and "es: 'Hola, mundo; hola.'" in printed
    with pytest.raises(SystemExit, match="out is not empty"):
        run_main(prepare, "a.tsv", "--out", "out")


def test_a_closed_pipe_still_leaves_the_whole_corpus():
    with mock.patch("builtins.print", side_effect=BrokenPipeError), pytest.raises(BrokenPipeError):
        prepare.write_corpus({"train": PAIRS, "test": PAIRS}, ("en", "es"), Path("out"))
    assert Path("out/README.md").exists() and Path("out/en-es/test.parquet").exists()
