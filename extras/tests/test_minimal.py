import inspect
import runpy
import sys
import types

import transformer
from tests.helpers import ROOT


def test_part_one_alone_learns_to_write_numbers_backwards(monkeypatch, capsys):
    text, part_one = inspect.getsource(transformer), types.ModuleType("transformer")
    monkeypatch.setitem(sys.modules, "transformer", part_one)
    exec(text[: text.index("# PART II.")], vars(part_one))
    runpy.run_path(str(ROOT / "extras/minimal.py"), run_name="__main__")
    rows = [line.split(" -> ") for line in capsys.readouterr().out.splitlines() if "->" in line]
    assert len(rows) == 5 and all(answer == question[::-1] for question, answer in rows)
