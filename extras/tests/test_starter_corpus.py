import gzip
import re
from collections import Counter
from pathlib import Path

import pytest

from extras import starter_corpus
from transformer_translator.habits import bare, writing_habits


@pytest.fixture
def mixed(run_main, monkeypatch):
    monkeypatch.setattr(starter_corpus, "EVERYDAY", Path("everyday.tsv"))
    files = {
        "a/train.en": "Tom has 25 dogs.\nHello.\nCheers!\n",
        "a/train.es": "Tom tiene 25 perros.\nHola.\n¡Salud!\n",
        "a/validation.en": "Yes.\n",
        "a/validation.es": "Sí.\n",
        "a/test.en": "Hi.\n",
        "a/test.es": "HOLA.\n",
        "everyday.tsv": "# A title\nen\tes\nOpen a.org.\tAbre a.org.\nWell, he?\tY, ¿él?\n",
        "b/train/python_docs.tsv.gz": "Module.\tMódulo.\n",
        "b/validation.tsv": "No.\tNo.\n",
        "b/test.tsv": "Go.\tVe.\n",
        "b/train/europarl.tsv.gz": "(FR) Thanks.\t(FR) Gracias.\n",
        "b/train/lex_a.tsv.gz": "dogs\tperros\ndogs\tcanes\nyak\tyac\n",
    }
    for name, text in files.items():
        Path(name).parent.mkdir(parents=True, exist_ok=True)
        Path(name).write_bytes(gzip.compress(text.encode()) if "gz" in name else text.encode())
    run_main(starter_corpus, "a", "b", "out", "--rounds", "400")
    return starter_corpus.read_aligned(Path("out/train"))


def test_swaps_are_alike_on_both_sides(mixed):
    pairs = {pair for pair in mixed if " has " in pair[0] and not pair[1].startswith("¿")}
    for english, spanish in pairs:
        expected = english.replace(" has ", " tiene ").lower()
        assert bare(re.sub(r"dogs(?=\W*$)", "perros", expected)).rstrip(".") == bare(
            spanish
        ).rstrip(".")
    kinds = "^Tom has 25", "^(?!Tom)[A-Z]", r"^\d\d has", r"has (?!25)\d\d ", '" ?dogs"', " Dogs"
    for kind in kinds:
        assert any(re.search(kind, english) for english, _ in pairs), kind


def test_stand_ins_and_casual_typing_are_taught(mixed):
    opened = [
        pair for pair in mixed if pair[1].lower().startswith("abre ") and " tiene" not in pair[1]
    ]
    assert len(opened) == 1600
    assert all(re.fullmatch(r"open (\d\d)\.abre \1\.", "".join(p).lower()) for p in opened)
    asked = Counter(spanish for english, spanish in mixed if english == "Well, he?")
    assert asked["Y, ¿él?"] > 10 * asked["Y el."] > 0


def test_a_phrase_gets_its_capital_and_question_marks():
    entries, seen = [("are you busy", "estás ocupado")], Counter(["are", "you", "busy"])
    sentences = starter_corpus.as_sentences(entries, seen, writing_habits(["Are you well?"] * 3))
    assert sentences == [("Are you busy?", "¿Estás ocupado?")]


def test_sources_are_sampled_and_tidied_and_no_held_out_side_gets_in(mixed):
    counts = Counter(" ".join(re.findall(r"\w+", " ".join(pair).lower())) for pair in mixed)
    assert counts["cheers salud"] == 400 * (1.5 + 2)  # as Tatoeba's, and again as a saying
    assert counts["thanks gracias"] == 240 and 270 < counts["dogs perros"] <= 280
    assert not counts.keys() & {"hello hola", "module módulo", "dogs canes", "yak yac", "en es"}
    assert {("Dogs.", "Perros."), ("dogs.", "perros.")} < set(mixed)


def test_the_everyday_pairs_are_many_distinct_and_say_what_they_are():
    assert "Generated" in starter_corpus.EVERYDAY.read_text("utf-8").partition("\n")[0]
    pairs = starter_corpus.read_table(starter_corpus.EVERYDAY, 2)
    assert len(set(pairs)) == len(pairs) > 4000 and all(a and b for a, b in pairs)
