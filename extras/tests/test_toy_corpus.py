import pyarrow.parquet

from extras import toy_corpus
from tests.helpers import ROOT


def pairs(folder):
    return pyarrow.parquet.read_table(f"{folder}/en-es/train.parquet")["translation"].to_pylist()


def test_one_clause_is_the_smoke_presets_corpus_and_more_are_joined(run_main):
    run_main(toy_corpus, "one")
    assert pairs("one") == pairs(ROOT / "starter/toy")
    run_main(toy_corpus, "three", "--clauses", "3")
    assert {(row["en"].count(" and "), row["es"].count(" y ")) for row in pairs("three")} == {
        (2, 2)
    }
