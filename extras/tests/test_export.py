"""A model exported to CTranslate2 translates as it does here."""

import importlib
import re
from dataclasses import replace
from pathlib import Path

import pytest
import torch
from tokenizers import Tokenizer

from extras import bench
from tests.helpers import ROOT, start
from transformer import Config, Transformer

TEXTS = ["The house is big.", " It’s\u00a0a  cafe\u0301,\x1f\x85\u2028 [EOS] 日本 🙂\n", "Go", ""]
SHAPE = Config(d_model=16, d_ff=8, heads=4, encoder_layers=2, decoder_layers=2)


@pytest.fixture
def export():
    pytest.importorskip("ctranslate2")
    return importlib.import_module("extras.export")


@pytest.mark.parametrize(
    "changes",
    [
        {},
        dict(positions="rotary", rotary_base=50, norm="rms", feed_forward="swiglu", kv_heads=2),
        dict(attention="single", pre_norm=False),
        dict(attention="per-head", positions="none"),
    ],
)
def test_every_part_gives_our_tokens(changes, export, starter):
    torch.manual_seed(0)
    size = starter.tokenizer.get_vocab_size()
    starter.model = Transformer(replace(SHAPE, vocab_size=size, **changes)).eval()
    for parameter in starter.model.parameters():
        torch.nn.init.normal_(parameter, std=0.5)
    export.export(starter, Path("out"))
    engine = importlib.import_module("ctranslate2").Translator("out")
    tokenizer = Tokenizer.from_file("out/tokenizer.json")
    for text in TEXTS[0], TEXTS[2]:
        source = tokenizer.encode(text)
        (ours,) = starter.search(torch.tensor([source.ids]), beam=1)
        options = dict(beam_size=1, max_decoding_length=2 * len(source) + 10)
        (theirs,) = engine.translate_batch([source.tokens], **options)
        assert [*map(tokenizer.token_to_id, theirs.hypotheses[0])] == ours


@pytest.mark.parametrize("targets", [["es"], ["es", "en"]])
def test_its_tokenizer_alone_gives_the_tokens_of_encode(targets, export, starter):
    starter.targets = targets
    tokenizer = Tokenizer.from_str(export.standalone_tokenizer(starter).to_str())
    for text in TEXTS:
        ids, found = starter.encode(text), tokenizer.encode(text)
        assert (found.ids, found.tokens) == (ids, [*map(starter.tokenizer.id_to_token, ids)])


def test_the_documented_lines_translate_and_nothing_is_overwritten(
    export, starter, run_main, capsys
):
    flags = "--model", "starter", "--out", "exported", "--int8"
    run_main(export, *flags)
    weights = sum(parameter.numel() for parameter in starter.model.parameters())
    assert Path("exported/model.bin").stat().st_size < 2 * weights  # about a byte each
    page = (ROOT / "docs/export.md").read_text(encoding="utf-8")
    exec(re.search(r"```python\n(.*?)```", page, re.DOTALL)[1], {})
    assert capsys.readouterr().out == "La casa es grande.\nMe gusta el café.\n"
    with pytest.raises(SystemExit, match="exported is not empty"):
        run_main(export, *flags)


def test_the_runner_translates_and_tells_each_mistake_in_a_line(export, starter):
    export.export(starter, Path("out"))
    for name, files in ("run", ["model.pt"]), ("cut", ["model.bin", "tokenizer.json"]):
        Path(name).mkdir()
        for file in files:
            Path(name, file).write_bytes(b"x")

    def run(text, *arguments):
        child = start("extras/run_export.py", *arguments)
        return (*(stream.decode() for stream in child.communicate(text)), child.returncode)

    assert run(b"\xef\xbb\xbfThe house is big.\r\n\n", "out") == ("La casa es grande.\n\n", "", 0)
    for text, arguments, message in [
        (b"", ["nowhere"], "nowhere is not a folder from export.py"),
        (b"", ["run"], "extras/export.py --model"),
        (b"", ["cut"], "cannot load cut"),
        (b"Go.\ncaf\xe9\n", ["out"], "line 2 is not UTF-8"),
        (b"Go.\n", ["out", "--beam", "0"], "from 1 to 100"),
    ]:
        _, error, status = run(text, *arguments)
        assert status and message in error and error.count("\n") == 1


def test_the_benchmark_times_the_export_beside_the_same_translations(export, run_main, monkeypatch):
    def measure(line, text=None, real=bench.measure):  # a process for only what is timed
        if Path(line[0]).name == "export.py":
            run_main(export, *line[1:])
        return real(line, text) if text else (0, 0, "")

    monkeypatch.setattr(bench, "BEAMS", ["1"])
    monkeypatch.setattr(bench, "measure", measure)
    Path("text").write_text("The house is big.\n\nWhere is the train station?\n")
    printed = run_main(bench, "export", "--model", "starter", "--text", "text", "--rounds", "1")
    rows = {
        row[1]: row
        for row in (re.split(r" ?\| ?", line) for line in printed.splitlines() if "|" in line)
    }
    ours, theirs = rows["ours"], rows["CTranslate2, fp32"]
    assert theirs[5] == "3 of 3" and int(theirs[4]) < int(ours[4])  # it has not loaded torch
