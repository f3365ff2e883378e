import gzip
import re
from collections import Counter
from pathlib import Path

import pytest

from extras import starter_corpus


@pytest.fixture
def mixed(run_main):
    files = {
        "a/train.en": "Tom has 25 dogs.\nHello.\nCheers!\n",
        "a/train.es": "Tom tiene 25 perros.\nHola.\n¡Salud!\n",
        "a/validation.en": "Yes.\n",
        "a/validation.es": "Sí.\n",
        "a/test.en": "Hi.\n",
        "a/test.es": "HOLA.\n",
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
    pairs = {pair for pair in mixed if " " in pair[0]}
    for english, spanish in pairs:
        expected = re.sub(r"\bdogs", "perros", english.replace(" has ", " tiene "))
        assert expected.replace(" Dogs.", " Perros.") == spanish
    for kind in "^Tom has 25", "^(?!Tom)[A-Z]", r"^\d\d has", r"has (?!25)\d\d ", '"dogs"', " Dogs":
        assert any(re.search(kind, english) for english, _ in pairs), kind


def test_a_phrase_gets_its_capital_and_question_marks():
    entries, seen = [("are you busy", "estás ocupado")], Counter(["are", "you", "busy"])
    assert starter_corpus.as_sentences(entries, seen) == [("Are you busy?", "¿Estás ocupado?")]


def test_sources_are_sampled_and_tidied_and_no_held_out_side_gets_in(mixed):
    short = [tuple(side.replace('"', "") for side in pair) for pair in mixed if " " not in pair[0]]
    assert Counter((english.lower(), spanish.lower()) for english, spanish in short) == {
        ("thanks.", "gracias."): 200,
        ("dogs.", "perros."): 400,
        ("cheers!", "¡salud!"): 400 * (2.5 + 12),  # as Tatoeba's, and again as a saying
    }
    assert {("Dogs.", "Perros."), ("dogs.", "perros.")} < set(short)
    assert all(english.islower() == spanish.islower() for english, spanish in short)
    assert len(mixed) - len(short) == 1000
