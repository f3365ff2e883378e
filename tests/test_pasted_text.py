"""Text as people paste it, and translate.py as a command, with the starter model."""

import json
import os
import random
import re
from pathlib import Path

import pytest
import torch

import translate
from tests.helpers import start
from transformer import beam_search
from transformer_translator.habits import writing_habits
from transformer_translator.model_file import FORMAT, STARTER, load_model, newest_model
from transformer_translator.pasted_text import read_lines
from transformer_translator.stand_ins import disguise, take_apart

ENGLISH, SPANISH = "The house is big.", "La casa es grande."


@pytest.fixture
def echo(starter):
    """A translator whose "model" puts brackets around each sentence that it is given."""
    starter.max_length = 100
    starter.habits["en"] = writing_habits(["So I told Tom.", "Did Tom say so?", "So it is."])
    starter.translate_sentences = lambda sentences, **_: [f"<{s}>" for s in sentences]
    return starter


@pytest.mark.parametrize(
    "text, expected",
    [
        ("One. Two!  Three?\nFour.", "<One.> <Two!>  <Three?>\n<Four.>"),
        (
            "Dr. Ray paid 3.50 today. So did I. Yes.",
            "<Dr. Ray paid 3.50 today.> <So did I.> <Yes.>",
        ),
        ("J. Smith is in the U.S. now, e.g. here.", "<J. Smith is in the U.S. now, e.g. here.>"),
        ('"Go!" he said. "Now." Wait... no.', '<"Go!" he said.> "<Now.>" <Wait... no.>'),
        ("  - One.\r\n2. Two.\t3", "  - <One.>\r\n2. <Two.>\t3"),
        ("See https://a.example/b?c=1. Fine 👍🏽", "<See https://a.example/b?c=1.> <Fine.> 👍🏽"),
        ("DID I SEE TOM? SO IT IS.", "<Did I see Tom?> <So it is.>"),
        ("It’s a cafe\u0301.", "<It's a café.>"),
        ("the house", "<The house.>"),
        ("password\nPassword\nyes", "<password.>\n<Password.>\n<Yes.>"),
        (
            "a) One\n- [x] Two\n(iv) Three\n## Four",
            "a) <One.>\n- [x] <Two.>\n(iv) <Three.>\n## <Four.>",
        ),
        (
            "<p>One.</p><p><i>Two.</i> **Three**.</p>",
            "<p><One.></p><p><i><Two.></i> **<Three.>**.</p>",
        ),
        ("(One. Two.) „Three.“ ‘Four.’", "(<One.> <Two.>) „<Three.>“ ‘<Four.>’"),
        ("I like it 😍 See you", "<I like it.> 😍 <See you.>"),
        ("\x1b[1;31mThe o\ufb03ce is o\xadpe\u200bn.\x1b[0m", "<The office is open.>"),
        ("How To See Tom in the Big Car", "<How to see Tom in the big car.>"),
        ("I told Will Long.", "<I told Will Long.>"),
        ("Call Bill.", "<Call Bill.>"),
        ("The XKCD Car", "<The XKCD car.>"),
        ("Who is Will Long?", "<Who is Will Long?>"),
        ("vi. One\n– Two\n-Three", "vi. <One.>\n– <Two.>\n-<Three.>"),
        ("<!-- A note. Mind it. --> Go.", "<!-- A note. Mind it. --> <Go.>"),
        ("Type `a . b | c` now. Go.", "<Type `a . b | c` now.> <Go.>"),
        ('See <img alt="A. B."> now.', '<See <img alt="A. B."> now.>'),
        ("Hi {{ a | b }}, go.", "<Hi {{ a | b }}, go.>"),
        ("I live in ........ Street.", "<I live in ........ Street.>"),
        ("It is big.[3] It is red.¹ Go.", "<It is big.>[3] <It is red.>¹ <Go.>"),
        ("See It > Go On", "<See it.> > <Go on.>"),
        ("| One | Two |", "| <One.> | <Two.> |"),
        ("Go at 9 a. m. on Jan. 5 now. Go.", "<Go at 9 a. m. on Jan. 5 now.> <Go.>"),
        ("hi. go on. 5 are in", "<Hi.> <Go on.> <5 are in.>"),
        ("See EE. UU. now.", "<See EE. UU. now.>"),
        (
            "-Sí. -A go? –¿Él? —Go.\n•One\n>I go",
            "-<Sí.> -<A go?> –<¿Él?> —<Go.>\n•<One.>\n><I go.>",
        ),
        ("-5 is low.\n-v is on.", "<-5 is low.>\n<-v is on.>"),
        ("Go on :)\nGo;-)\nGo.&nbsp;", "<Go on.> :)\n<Go.>;-)\n<Go.>&nbsp;"),
        ("<a>One</a><a>Go on</a>", "<a><One.></a><a><Go on.></a>"),
    ],
)
def test_what_the_model_is_given(text, expected, echo):
    assert echo.translate([text]) == [expected]


def test_what_is_not_language_passes_through(echo):
    texts = ["", "  ", "---", "42", "3.50", "🙂", "❤️", "https://a.example/B_(c)", "me@a.example"]
    assert echo.translate(texts) == texts


def test_nothing_is_dropped_and_no_part_is_past_the_models_length(echo):
    rng, echo.max_length = random.Random(0), 12
    bits = [
        *"ab .,!?\n\"'…。-5é🙂(){}*<>`\u0301\u2028",
        " the ",
        "Dr. ",
        "www.a.b",
        "x" * 30,
        "日本語",
    ]
    texts = ["".join(rng.choices(bits, k=rng.randrange(60))) for _ in range(300)]
    for text in [*texts, "a" * 10_000, "a, " * 3000]:
        parts = list(echo.split(text, echo.habits["en"]))
        assert "".join(part for part, _ in parts) == text
        shown = [disguise(take_apart(part, {"LATIN"}))[0] for part, is_said in parts if is_said]
        sources = [echo.encode(echo.conform(part, echo.habits["en"])) for part in shown]
        assert max(map(len, sources), default=0) <= 12
    assert len(echo.translate(texts)) == 300


def test_a_model_for_another_script_is_given_its_sentences(echo):
    echo.scripts = {"CJK"}
    assert echo.translate(["你好。再见。"]) == ["<你好。><再见。>"]


def test_a_long_sentence_is_cut_after_a_clause(echo):
    echo.max_length = 12
    text = "The dog sees the red house, the cat sees the old table."
    assert echo.translate([text]) == ["<The dog sees the red house,> <The cat sees the old table.>"]


def test_loops_are_cut_unless_the_source_has_them(echo):
    echo.translate_sentences = lambda sentences, **_: ["No, no, no, no, no."] * len(sentences)
    assert echo.translate(["No", "No, no, no."]) == ["No", "No, no, no, no, no."]


def test_the_starter_is_small_computes_in_fp32_and_translates_both_ways(starter):
    assert STARTER.stat().st_size <= 15_000_000
    assert {parameter.dtype for parameter in starter.model.parameters()} == {torch.float32}
    pinned = {
        ENGLISH: SPANISH,
        "Where is the train station?": "¿Dónde está la estación de tren?",
        "I don't like coffee.": "No me gusta el café.",
        "She bought a new car yesterday.": "Ella compró un coche nuevo ayer.",
        "I gave Ngozi a book.": "Le di un libro a Ngozi.",
    }
    assert starter.translate(list(pinned)) == list(pinned.values())
    back = starter.translate([SPANISH, "donde vives"], to="en")
    assert back == [ENGLISH, "Where do you live?"]


@pytest.mark.parametrize(
    "text, expected",
    [
        (f"{ENGLISH}  {ENGLISH}\n---", f"{SPANISH}  {SPANISH}\n---"),
        (ENGLISH.upper(), SPANISH),
        ("the house is big", SPANISH[:-1]),
        ("i cant sleep", "No puedo dormir"),
        ("do you speak english", "¿Hablas inglés?"),
        ("Hello world", "Hola mundo"),
        ("Nice to meet you.", "Mucho gusto."),
        (f"{ENGLISH} 🙂 https://a.example", f"{SPANISH} 🙂 https://a.example"),
    ],
)
def test_pasted_text_with_the_real_model(text, expected, starter):
    assert starter.translate([text]) == [expected]


def test_other_spellings_translate_as_the_plain_one(starter):
    assert len(set(starter.translate(["I'm in the café.", "I’m in the cafe\u0301."]))) == 1


def test_one_word_in_gives_no_long_loop_out(starter):
    words = ["no", "Hello", "the", "a", "cat", "very", "xqzt", "ha"]
    assert all(1 <= len(output.split()) <= 4 for output in starter.translate(words))


def test_the_model_cannot_add_a_line_a_control_code_or_half_a_character(starter, monkeypatch):
    ids = starter.tokenizer.encode("a\nb\x1b\r\u2028\x9bc 🦉").ids[:-1]
    monkeypatch.setattr("transformer_translator.translator.beam_search", lambda *_, **__: [ids])
    assert starter.translate(["Hello."]) == ["a b c"]


@pytest.mark.parametrize("flags", [[], ["--raw"]])
def test_a_translation_that_stops_at_its_limit_is_named(flags, monkeypatch, capsys):
    monkeypatch.setattr("sys.argv", ["translate.py", "--model", "starter", *flags, "", ENGLISH])
    for module in "transformer", "transformer_translator.translator":
        monkeypatch.setattr(f"{module}.length_limits", lambda source: 2 + 0 * source[:, 0])
    translate.command()
    warning = "warning: line 2: the translation stopped at its length limit\n"
    assert capsys.readouterr() == ("\nLa casa\n", warning)


def test_text_in_the_other_language_gets_one_line_of_advice(starter, monkeypatch, capsys):
    spanish, english = "No sé dónde están las llaves de mi casa.", "I don't know where my keys are."
    assert starter.likelier_direction([spanish]) == "en"
    assert starter.likelier_direction(["", english], to="en") == "es"
    for texts, to in ([english], None), ([spanish], "en"), (["42", "No"], None), ([], None):
        assert starter.likelier_direction(texts, to) is None
    monkeypatch.setattr(translate, "read_lines", lambda _: [[spanish], [spanish]])
    monkeypatch.setattr("sys.argv", ["translate.py", "--model", "starter"])
    translate.command()
    out, err = capsys.readouterr()
    assert err == "note: this looks like es; to translate it, use --to en\n"
    assert out.splitlines() == starter.translate([spanish] * 2)  # the direction stays as asked


def test_the_command_takes_the_route_of_the_class(run_main, monkeypatch):
    monkeypatch.setattr(
        translate.Translator, "translate_sentences", lambda _, s, **__: ["!"] * len(s)
    )
    assert run_main(translate, "--model", "starter", "One. Two.") == "! !\n"
    assert run_main(translate, "--model", "starter", "--raw", "One. Two.") == "!\n"


def test_a_translator_prints_as_one_line(starter):
    assert re.fullmatch(
        r"<Translator: en to es, es to en; [\d,]+ parameters on cpu>", repr(starter)
    )


def test_n_lines_in_give_n_lines_of_utf8_out_in_any_locale():
    ascii_only = os.environ | {"LC_ALL": "C", "PYTHONIOENCODING": "ascii", "PYTHONUTF8": "0"}
    child = start("translate.py", env=ascii_only)
    out, err = child.communicate(f"\ufeff{ENGLISH}\r\n\n🙂\nTom is here.".encode())
    assert out.decode().splitlines() == [SPANISH, "", "🙂", "Tom está aquí."]
    assert len(err.splitlines()) == 1 and b"starter" in err and b"python train.py" in err


@pytest.mark.skipif(os.name != "posix", reason="needs a POSIX terminal")
def test_a_terminal_is_answered_at_once_and_a_closed_pipe_is_no_traceback():
    import pty
    import select

    keyboard, terminal = pty.openpty()
    child = start("translate.py", "--model", STARTER, stdin=terminal)
    try:
        os.write(keyboard, f"{ENGLISH}\n".encode())
        assert select.select([child.stdout], [], [], 60)[0]
        assert child.stdout.readline().decode() == SPANISH + "\n"
        child.stdout.close()
        os.write(keyboard, f"{ENGLISH}\n".encode())
        assert child.wait(60) == 0 and child.stderr.read() == b""
    finally:
        child.kill()


def test_a_pipe_is_answered_as_soon_as_nothing_more_is_waiting():
    reading, writing = os.pipe()
    with open(reading, "rb") as stream, open(writing, "wb", buffering=0) as other_program:
        batches = read_lines(stream)
        other_program.write(b"one\ntwo\nthr")
        assert next(batches) == ["one", "two"]
        other_program.write(b"ee\n")
        assert next(batches) == ["three"]


@pytest.mark.parametrize(
    "arguments, advice",
    [(["notes.txt"], "< before"), (["how", "are"], "quotation marks"), (["It is.", "No."], None)],
)
def test_a_likely_slip_gets_a_line_of_advice(arguments, advice, monkeypatch, capsys):
    Path("notes.txt").touch()
    monkeypatch.setattr("sys.argv", ["translate.py", "--model", "starter", *arguments])
    translate.command()
    out, err = capsys.readouterr()
    assert len(out.splitlines()) == len(arguments)
    assert advice in err and err.count("\n") == 1 if advice else not err


def test_a_pipe_is_read_in_bounded_batches():
    Path("in").write_bytes(b"a few words\n" * 50_000)
    with open("in", "rb") as stream:
        sizes = [len(batch) for batch in read_lines(stream)]
    assert sum(sizes) == 50_000 and 100 < max(sizes) < 10_000


@pytest.mark.parametrize(
    "line, fault", [(b"x" * 10**7, "has over 100,000"), (b"caf\xe9", "is not UTF-8")], ids=[1, 2]
)
def test_a_bad_line_is_refused_after_the_good_ones_are_answered(line, fault):
    Path("in").write_bytes(b"fine\n" + line)
    with open("in", "rb") as stream:
        batches = read_lines(stream)
        assert next(batches) == ["fine"] and stream.tell() < 10**6
        with pytest.raises(ValueError, match=f"line 2 {fault}"):
            next(batches)


def test_the_newest_run_is_the_default_but_never_one_of_the_preset_smoke(capsys):
    assert newest_model() == STARTER
    for age, name in enumerate(["toy", "new", "old"]):
        Path("runs", name).mkdir(parents=True)
        path, saved = Path("runs", name, "model.pt"), load_model(STARTER)
        torch.save(saved | {"settings": {"preset": "smoke" if name == "toy" else "tiny"}}, path)
        os.utime(path, (1e9 - age, 1e9 - age))
    assert newest_model() == Path("runs/new/model.pt")
    assert "new" in capsys.readouterr().err


@pytest.mark.parametrize(
    "scores, said",
    [
        (dict(bleu=0.2, validation_loss=4), "runs/trial has learnt too little"),
        (dict(validation_loss=7), "runs/trial has learnt too little"),
        (dict(bleu=21.34, validation_loss=7), "BLEU 21.3); for the starter, add --model starter"),
        (dict(validation_loss=3), "Using runs/trial"),
    ],
)
def test_a_run_that_has_learnt_nothing_is_passed_over(scores, said, capsys):
    Path("runs/trial").mkdir(parents=True)
    Path("runs/trial/model.pt").touch()
    row = json.dumps({"kind": "validation", **scores})
    Path("runs/trial/log.jsonl").write_text(f"{row}\n{row[:-3]}")
    assert (newest_model() == STARTER) == ("too little" in said)
    assert said in capsys.readouterr().err.replace(os.sep, "/")


def test_a_run_is_announced_with_the_score_of_its_model(capsys):
    Path("runs/a").mkdir(parents=True)
    torch.save({"format": FORMAT, "validation": {"bleu": 20.0}}, "runs/a/model.pt")
    Path("runs/a/log.jsonl").write_text('{"kind": "validation", "bleu": 25, "validation_loss": 2}')
    assert newest_model() != STARTER and "BLEU 20.0" in capsys.readouterr().err


class Trap:
    def __reduce__(self):
        return os.mkdir, ("sprung",)


def test_a_wrong_model_or_language_gets_a_clear_message(run_main):
    whole = STARTER.read_bytes()
    middle = len(whole) // 2
    Path("cut.pt").write_bytes(whole[:middle])
    Path("flipped.pt").write_bytes(whole[:middle] + bytes(999) + whole[middle + 999 :])
    torch.save({"format": 1, "config": Trap()}, "trap.pt")
    torch.save({"format": 1, "state": {}}, "resume.pt")
    torch.save({"format": FORMAT + 1}, "future.pt")
    for flags, message in [
        (["missing.pt"], "no model at missing.pt"),
        *(([name], "damaged") for name in ("cut.pt", "flipped.pt", "trap.pt")),
        (["future.pt"], "newer version"),
        (["resume.pt"], "use a run's model.pt"),
        ([STARTER, "--to", "fr"], "translates into es and en, not fr"),
        ([STARTER, "caf\udce9"], "not UTF-8"),
        ([STARTER, "--beam", "0"], "from 1 to 100"),
    ]:
        with pytest.raises(SystemExit, match=message):
            run_main(translate, "Hello.", "--model", *flags)
    assert not Path("sprung").exists()


@pytest.mark.parametrize("flags, used", [([], torch.float32), (["--half"], torch.bfloat16)])
def test_16_bits_are_used_only_when_asked_for(flags, used, run_main, monkeypatch):
    search, seen = beam_search, []

    def spy(model, source, **options):
        seen.append(model.embedding.table.dtype)
        return search(model, source, **options)

    monkeypatch.setattr("transformer_translator.translator.beam_search", spy)
    monkeypatch.setattr(
        "transformer_translator.translator.pick_precision", lambda device: torch.bfloat16
    )
    assert run_main(translate, ENGLISH, "--device", "cpu", *flags) == SPANISH + "\n"
    assert seen == [used]
