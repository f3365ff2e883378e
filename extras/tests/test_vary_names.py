from pathlib import Path

from extras import vary_names


def test_names_are_varied_alike_on_both_sides_and_in_training_only(run_main):
    Path("in").mkdir()
    files = {"train.en": "Tom sings\nTomorrow\nTom left\n", "test.en": "Tom sings\n"}
    for name, text in (files | {"train.es": "Tom canta\nMañana\nSe fue\n"}).items():
        Path("in", name).write_bytes(text.encode() * 20)
    run_main(vary_names, "in", "out", "Tom")
    en, es = (Path("out/train." + x).read_text("utf-8").splitlines() for x in ("en", "es"))
    names = [line.removesuffix(" sings") for line in en[::3]]
    assert names == [line.removesuffix(" canta") for line in es[::3]] and len(set(names)) > 3
    assert set(en[1::3] + en[2::3]) == {"Tomorrow", "Tom left"}
    assert Path("out/test.en").read_bytes() == Path("in/test.en").read_bytes()
