"""train.py --data, given a file, a folder or a data set as people really have them."""

import gzip
import http.server
import json
import os
import signal
import sys
import threading
import time
from pathlib import Path

import datasets
import pytest

from tests.helpers import make_corpus, start
from transformer_translator.commands import UserError
from transformer_translator.corpus import load_corpus
from transformer_translator.planning import make_settings
from transformer_translator.splits import load_splits, texts

PAIRS = [("The tap drips.", "El grifo gotea."), ("Yes, it does.", "Sí, gotea."), ("007", "007")]
HELD = [("A wasp.", "Una avispa.")]
posix_only = pytest.mark.skipif(os.name != "posix", reason="needs pipes with names, and signals")


def lines(pairs, shape="{}\t{}"):
    return "".join(shape.format(*pair) + "\n" for pair in pairs)


def aligned(name, pairs, ending=""):
    return {f"{name}.en{ending}": lines(pairs, "{0}"), f"{name}.es{ending}": lines(pairs, "{1}")}


def records(keys, inside=None):
    rows = (dict(zip(keys, pair, strict=True)) for pair in PAIRS)
    return "".join(json.dumps({inside: row, "id": 1} if inside else row) + "\n\n" for row in rows)


def write(files, folder="."):
    for name, text in files.items():
        path, data = Path(folder, name), text.encode()
        path.parent.mkdir(parents=True, exist_ok=True)
        path.write_bytes(gzip.compress(data) if name.endswith(".gz") else data)


def read(data, **flags):
    s = make_settings(dict(data=data, **flags))
    return {name: list(texts(split, s)) for name, split in load_splits(s)[0].items()}


@pytest.mark.parametrize(
    "name, text",
    [
        ("a.tsv.gz", lines(PAIRS)),
        ("a.jsonl", records(["en", "es"], inside="translation")),
        ("a.json", records(["eng_Latn", "Spanish"])),
        ("a.txt", lines(PAIRS, "{} ||| {}")),
        ("a.tsv", "spa_Latn\teng_Latn\n" + lines(PAIRS, "{1}\t{0}")),
        ("a.csv", "Spanish words/sentences,English phrases\n" + lines(PAIRS, '"{1}","{0}"')),
        ("a.tsv", "text_a\ttext_b\n" + lines(PAIRS)),
        ("a.tsv", "id\tmine\ttheirs\n" + lines(PAIRS, "7\t{}\t{}")),
    ],
    ids=range(8),
)
def test_a_file_is_read_directly_and_its_first_pairs_are_shown(name, text, capsys):
    write({name: text})
    for _ in "first", "from the cache":
        assert read(name)["train"] == PAIRS
        assert "en: 'The tap drips.'  es: 'El grifo gotea.'" in capsys.readouterr().out


@pytest.mark.parametrize(
    "files",
    [
        aligned("train", PAIRS) | aligned("dev", HELD),
        aligned("Train", PAIRS, ".gz") | aligned("valid", HELD, ".gz"),
        aligned("Books.en-es", PAIRS) | aligned("val", HELD, ".txt") | {"README": "x"},
        aligned("opus.en-es-train", PAIRS) | aligned("opus.en-es-dev", HELD),
        {"train.tsv": lines(PAIRS), "dev.tsv": lines(HELD), "notes.txt": "x"},
        {"train.jsonl": records(["en", "es"]), "validation.csv": lines(HELD, "{},{}")},
    ],
    ids=range(6),
)
def test_a_folder_is_read_with_its_validation_split(files):
    write(files, "corpus [v2]")
    assert read("corpus [v2]") == {"train": PAIRS, "validation": HELD}


@pytest.mark.parametrize(
    "top, notice",
    [
        ("High time\tEs hora\n", "column 1 is read as en and column 2 as es, from line 1"),
        ("text_a\ttext_b\n", "column 1 is read as en and column 2 as es, from line 2"),
        ("Go.\tVe.\nes\ten\n", "column 2 is read as en and column 1 as es, from line 3"),
        ("en\tes\n", None),
    ],
)
def test_it_says_how_a_table_is_read_unless_its_first_line_does(top, notice, capsys):
    write({"a.tsv": top + lines(PAIRS)})
    read("a.tsv")
    printed = capsys.readouterr().out
    assert notice in printed if notice else "is read as" not in printed


@pytest.mark.parametrize(
    "name",
    "more.tsv notes.txt test.en dev.es train.en.gz train.fr test.xlsx old.parquet LICENSE".split(),
)
def test_every_file_that_is_passed_over_is_named(name, capsys):
    others = dict.fromkeys([name, "zz/a.tsv", ".hidden", "model.pt", "log.jsonl"], lines(HELD))
    write(aligned("train", PAIRS) | others, "data")
    found = read("data")
    assert found["train"] == PAIRS and "test" not in found
    assert f"Not read: {name}, zz\n" in capsys.readouterr().out


def test_so_is_one_in_the_hubs_layout(capsys):
    write({"more.tsv": lines(HELD), "en-es/old.parquet": ""}, make_corpus("data", train=PAIRS))
    assert read("data")["train"] == PAIRS
    assert f"Not read: {Path('en-es/old.parquet')}, more.tsv\n" in capsys.readouterr().out


def test_parquet_files_alone_are_a_corpus_and_may_have_empty_rows(capsys):
    rows = [{"translation": row} for row in ({"en": "A wasp.", "es": "Una avispa."}, None)]
    datasets.Dataset.from_list(rows).to_parquet("data/pairs.parquet")
    write({"data/notes.md": "x"})
    assert read("data")["train"] == HELD and "Not read: notes.md" in capsys.readouterr().out


@pytest.mark.skipif(sys.platform != "linux", reason="other systems have no such names")
def test_a_file_whose_name_is_not_utf_8_is_named_too(capsys):
    write({"train.tsv": lines(PAIRS), "caf\udce9.txt": "x"}, "data")
    assert read("data")["train"] == PAIRS and "Not read: caf?.txt" in capsys.readouterr().out


def test_a_pair_with_no_training_split_says_what_it_has():
    with pytest.raises(UserError, match="no train split for de-fr, only test.*with English"):
        read(make_corpus("data", ("de", "fr"), test=HELD), source="de", target="fr")
    with pytest.raises(UserError, match="no train split"):
        read(make_corpus("other", train=PAIRS), validation="train")


@pytest.mark.parametrize(
    "files, data, message",
    [
        ({"a.zip": "PK"}, "a.zip", "an archive; unpack it"),
        ({"a.tar.gz": "x"}, "a.tar.gz", "an archive; unpack it"),
        ({"a.XLSX": "PK"}, "a.XLSX", "a spreadsheet; save it as CSV"),
        ({"a.tmx.gz": "<tmx>"}, "a.tmx.gz", "XML.*export it as TSV"),
        ({"a.po": 'msgid "a, b"'}, "a.po", "gettext"),
        ({"a.srt": "1\n00:00:01,000"}, "a.srt", "subtitles"),
        (aligned("train", PAIRS), "train.en", "one side of a corpus"),
        ({"a.json": '[\n  {\n    "en": "a",\n    "es": "b"\n  }\n]'}, "a.json", "JSON Lines"),
        ({"a.jsonl": "// pairs\n" + records(["en", "es"])}, "a.jsonl", "line 1 is not one JSON"),
        ({"a.jsonl": records(["en", "fr"])}, "a.jsonl", "has the keys .*fr"),
        ({"a.jsonl": '{"en": ["a"], "es": "b"}'}, "a.jsonl", "must both hold text"),
        ({"a.tsv": lines(PAIRS, "eng\tspa\t{}\t{}")}, "a.tsv", "language codes.*--columns 3 4"),
        ({"a.csv": 'en,es\n"Go,Ve\nFive inches",Cinco\n'}, "a.csv", "line 2: a quotation mark"),
        (aligned("A.en-es", PAIRS) | aligned("B.en-es", PAIRS), ".", "could both be the train"),
        ({"train.de": "a", "train.fr": "b"}, ".", "no train.en and train.es.*use --source"),
        ({"train.tmx": "<tmx>", "a.txt": "x"}, ".", "train.tmx.* XML.*export it as TSV"),
        ({"spa.txt": lines(PAIRS)}, ".", "has no train.en.*give one of its files"),
    ],
    ids=range(17),
)
def test_what_cannot_be_read_is_refused_with_the_way_out(files, data, message):
    write(files)
    with pytest.raises(UserError, match=message):
        read(data)


def test_a_cut_gzip_file_is_refused():
    Path("a.tsv.gz").write_bytes(gzip.compress(lines(PAIRS * 500).encode())[:-20])
    with pytest.raises(UserError, match="not a whole gzip file"):
        read("a.tsv.gz")


@posix_only
def test_a_pipe_is_read_whole_and_its_run_goes_on_without_it(fit):
    text = lines((f"house {n}", f"casa {n}") for n in range(900))
    os.mkfifo("pipe")
    threading.Thread(target=Path("pipe").write_text, args=[text], daemon=True).start()
    assert "train: 900 pairs" in fit("--data", "pipe", "--steps", "1")
    os.remove("pipe")
    assert "Resuming" in fit("--steps", "2")


@posix_only
def test_sigterm_leaves_nothing_of_a_half_prepared_corpus():
    child = start("extras/prepare.py", "/dev/stdin", "--out", "out")
    while not list(Path().glob("out/*/*")) and child.poll() is None:
        time.sleep(0.02)
    child.send_signal(signal.SIGTERM)
    assert child.wait(60) == 128 + signal.SIGTERM and not list(Path().glob("out/*"))


@pytest.mark.parametrize("configuration", [None, "iwslt2017-es-en", "eng_Latn-spa_Latn"])
@pytest.mark.parametrize("is_nested", [True, False])
def test_the_hubs_common_layouts(configuration, is_nested):
    card = "---\nconfigs:\n"
    for name in [configuration, "iwslt2017-en-fr"] if configuration else [None]:
        card += f"- config_name: {name}\n  data_files:\n"
        card += "".join(f"  - split: {s}\n    path: {name}/{s}.parquet\n" for s in ("train", "dev"))
        for split, pairs in ("train", PAIRS), ("dev", HELD):
            rows = [{"id": 1, "spa_Latn": b, "eng_Latn": a} for a, b in pairs]
            rows = [{"translation": {"en": a, "es": b}} for a, b in pairs] if is_nested else rows
            datasets.Dataset.from_list(rows).to_parquet(f"set/{name or 'data'}/{split}.parquet")
    if configuration:
        write({"set/README.md": card + "---\n"})
    assert read("set") == {"train": PAIRS, "validation": HELD}


def test_a_prepared_folder_may_have_brackets_in_its_name():
    assert read(make_corpus("corpus [v2]", train=PAIRS))["train"] == PAIRS


@pytest.mark.parametrize(
    "status, headers, message",
    [
        (429, {}, r"busy or down \(HTTP 429"),
        (503, {}, r"busy or down \(HTTP 503"),
        (503, {}, "cannot reach the Hub for en-es.*try again.*downloaded: en-fr"),
        (401, {"X-Error-Code": "GatedRepo"}, "is gated: ask for access"),
        (404, {"X-Error-Code": "RepoNotFound"}, "neither a file or folder here nor a data set"),
        (200, {"Content-Length": "999", "ETag": "a", "X-Repo-Commit": "b" * 40}, "cut short"),
    ],
)
def test_trouble_at_the_hub_gets_its_real_cause(status, headers, message, monkeypatch, tmp_path):
    class Hub(http.server.BaseHTTPRequestHandler):
        def do_GET(self):
            self.send_response(status)
            for header in headers.items():
                self.send_header(*header)
            self.end_headers()

        do_HEAD = do_GET

    monkeypatch.setattr(datasets.config, "HF_DATASETS_CACHE", tmp_path)
    if "downloaded" in message:  # another pair of the same data set, in an earlier run
        write({"someone___pairs/en-fr/0.0.0/abc/dataset_info.json": '{"config_name": "en-fr"}'})
    with http.server.HTTPServer(("127.0.0.1", 0), Hub) as server:
        threading.Thread(target=server.serve_forever, args=[0.01], daemon=True).start()
        monkeypatch.setattr(
            datasets.config, "HF_ENDPOINT", f"http://127.0.0.1:{server.server_port}"
        )
        monkeypatch.setattr(datasets.config, "HF_HUB_OFFLINE", False)
        monkeypatch.setattr("huggingface_hub.constants.HF_HUB_OFFLINE", False)
        monkeypatch.setattr("huggingface_hub.constants.HF_HUB_CACHE", str(tmp_path))
        monkeypatch.setattr(time, "sleep", lambda seconds: None)  # the client's back-off
        try:
            with pytest.raises(UserError, match=message):
                read("someone/pairs")
        finally:
            server.shutdown()


def test_repeats_and_long_copies_are_dropped_loudly_unless_a_flag_keeps_them(capsys):
    copy = "This line was left just as it stood."
    data = make_corpus("data", train=[*PAIRS, *PAIRS[:2], (copy, copy)], validation=HELD)
    assert load_corpus(make_settings({"data": data})).facts["dropped"] == {
        "repeated": 2,
        "untranslated": 1,
    }
    printed = capsys.readouterr().out
    assert "WARNING: the filters dropped 50%" in printed and "--no-drop-repeats" in printed
    assert "use --init" in printed
    keep = dict(data=data, drop_repeats=False, drop_copies=False)
    assert len(load_corpus(make_settings(keep)).pairs.lengths) == 6
    assert "WARNING" not in capsys.readouterr().out


def test_a_language_with_long_words_names_the_flag_that_keeps_it(fit):
    data = make_corpus("data", train=[*PAIRS, ("No.", "ཀ་ཁ་ག་ང་ཅ་ཆ་ཇ་ཉ")], validation=HELD)
    flags = "--data", data, "--steps", "1", "--vocab-size", "261"
    assert "mismatched in length: a larger --max-ratio" in fit(*flags)
    assert "dropped: none" in fit(*flags, "--max-ratio", "0", "--out", "all")


def test_a_small_corpus_gets_a_small_vocabulary_unless_one_is_asked_for():
    flags = {"data": make_settings({"preset": "smoke"}).data, "max_pairs": 30}
    fitted, asked = (
        load_corpus(make_settings(flags | more)).tokenizer().get_vocab_size()
        for more in ({}, {"vocab_size": 6000})
    )
    assert 261 < fitted < asked - 50


@pytest.mark.parametrize("name", ["ids.bin", "facts.pt"])
@pytest.mark.parametrize("spoil", [lambda data: data[:-40], lambda data: bytes(len(data))])
def test_a_cut_or_zeroed_token_cache_is_made_again(name, spoil, monkeypatch):
    monkeypatch.setattr(datasets.config, "HF_DATASETS_CACHE", Path("cache").resolve())
    s = make_settings({"data": make_corpus("data", train=PAIRS, validation=HELD)})
    ids = load_corpus(s).pairs.ids.tolist()
    (path,) = Path("cache").rglob(name)
    path.write_bytes(spoil(path.read_bytes()))
    assert load_corpus(s).pairs.ids.tolist() == ids
