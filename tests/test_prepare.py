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
        ("a\tb\tc\nd\te\tf\n", "line 1: cannot tell which.*--columns 1 2"),
        ("en\tfr\nHi\tSalut\n", "line 1: cannot tell which.*are en and es.*--target"),
        ("id,es\n1,Hola\n", "line 1: cannot tell which.*are en and es"),
        ("en\tes\tes\na\tb\tc\n", "line 1: cannot tell which"),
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


SWAPPED = "from,to,source,target\nes,en,Llueve.,It rains.\n"
DOUBTS = {
    "a spare column hides a comma": ("en,es,by\nGo.,Ve.,\nNo, sir.,No.,\n", "line 3 has 4 cells"),
    "and one without a header": ("1;Go.;Ve.;\n2;Go.;Ve.;\n3;A; b.;7;\n", "line 3 has 5 cells"),
    "and a line break": ('en\tes\tby\nGo on.\t"Sigue\nya."\tAna\n', "line 2: a quotation mark"),
    "a swapped header": ("en,es\n" + "Go.,Ve.\n" * 300 + "es,en\nVe.,Go.\n", "line 302.*header"),
    "spelt otherwise": ("en,es\nGo.,Ve.\nSpanish,English\nVe.,Go.\n", "line 3.*header"),
    "of another pair": ("en,es\nGo.,Ve.\nen,fr\nGo.,Va.\n", "line 3.*header"),
    "of roles": ("source,target\nGo.,Ve.\ntarget,source\nVe.,Go.\n", "line 3.*header"),
    "moved along": ("en,es,by\nGo.,Ve.,Ana\nby,en,es\nAna,Go.,Ve.\n", "line 3.*header"),
    "after none": ("Go.\tVe.\n" * 30 + "es\ten\nVe.\tGo.\n", "line 31.*header"),
    "columns of codes": (SWAPPED, "line 2 has language codes.*--columns"),
    "another pair's": ("a,src,b,tgt\nen,Go.,es,Ve.\nde,Geh.,fr,Va.\n", "line 3 has language codes"),
    "a source of rows": ("source,sentence,target\nblog,Go.,Ve.\n", "line 1.*--columns"),
    "standing last": ("English,translation,source\nGo.,Ve.,blog\n", "line 1.*--columns"),
    "in JSON": ('{"source": "blog", "text": "Go.", "translation": "Ve."}', "line 1.*--columns"),
    "wordy headings": ("n,Line in Spanish,Line in English\n1,Ve.,Go.\n", "line 1.*--columns"),
    "with no numbers": ("Frase en español\tFrase en inglés\nVe.\tGo.\n", "line 1.*--columns"),
    "XML": ('\n<?xml version="1.0"?>\n<a>Go, now</a>\n<a>Ve, ya</a>\n', "XML.*export it as TSV"),
    "undeclared": ('<xliff version="2">\n<a>Go, now</a>\n', "XML.*export it as TSV"),
}


@pytest.mark.parametrize("name", DOUBTS)
def test_a_doubt_stops_with_its_line_and_is_not_guessed_at(name, convert):
    data, message = DOUBTS[name]
    with pytest.raises(SystemExit, match=f"a.txt.*{message}"):
        convert({"a.txt": data})


@pytest.mark.parametrize("name", ["a swapped header", "XML"])
def test_skipping_rows_does_not_hide_what_spoils_the_others(name, convert):
    data, message = DOUBTS[name]
    with pytest.raises(SystemExit, match=message):
        convert({"a.txt": data}, "--skip-ragged")


@pytest.mark.parametrize(
    "data, flags",
    [
        (SWAPPED, "--columns target source"),
        (SWAPPED, "--source es --target en"),
        ("source,text,translation\nblog,It rains.,Llueve.\n", "--columns text translation"),
        ("Line in Spanish,Line in English\nLlueve.,It rains.\n", "--columns 2 1"),
        ("It rains.\tLlueve.\tCC-BY 2.0 (France) Attribution: #1 (a) & #2 (b)\n", ""),
        ("It rains.\tLlueve.\tCC-BY 2.0 (France) Attribution: #1\n", "--source es --target en"),
    ],
)
def test_each_way_out_works_and_ankis_files_need_none(data, flags, convert):
    assert convert({"a.txt": data}, *flags.split()) == [("It rains.", "Llueve.")]


@pytest.mark.parametrize(
    "data",
    [
        "en\tes\tby\nGo.\tVe.\nSpanish\tespañol\tAna\n",
        "en,es,by\nGo.,Ve.,Ana,\nSpanish,español,Ana,\n",
        "en,es,by\nGo.,Ve.,,,\nSpanish,español,Ana\n",
        "from,to,source,target\nen,es,Go.,Ve.\neng,spa,Spanish,español\n",
        "from,to,en,es\nes,en,Go.,Ve.\nen,es,Spanish,español\n",
        "id,source,target,text\n1,Go.,Ve.,x\n2,Spanish,español,y\n",
        "id,Line in English,Line in Spanish\n1,Go.,Ve.\n2,Spanish,español\n",
    ],
)
def test_what_only_resembles_a_doubt_is_read(data, convert):
    assert convert({"a.txt": data}) == [("Go.", "Ve."), ("Spanish", "español")]


def test_a_glossarys_words_may_be_language_codes(convert):
    pairs = [("it", "es"), ("in", "en"), ("it is", "es"), ("English", "inglés"), ("hi", "es hola")]
    assert convert({"a.tsv": table([("en", "es"), *pairs])}) == pairs


@pytest.mark.parametrize(
    "data, encoding",
    [("a\tb\n".encode("utf-16-le"), "utf-16"), ("a\tb\n".encode("utf-16") + b"c", "utf-16")],
)
def test_bytes_that_a_codec_refuses_are_the_users_mistake(data, encoding, convert):
    with pytest.raises(SystemExit, match="train.en.*not utf-16 text"):
        convert({"train.en": data, "train.es": data}, "--encoding", encoding)


def test_a_slip_in_the_code_keeps_its_traceback(convert, monkeypatch):
    monkeypatch.setattr("transformer_translator.headings.plain", int)
    monkeypatch.setattr("transformer_translator.own_corpus.column_name", str)
    with pytest.raises(ValueError, match="invalid literal"):
        convert({"a.tsv": table(PAIRS)})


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
        ({"train.en": "a\n", "more.tsv": "a\tb\n"}, "no train.es"),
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
