"""Nothing lost: what must not change comes through, or a warning names it."""

import io
import random
import re
import string

import pytest

import translate
from transformer_translator.words import take_apart

THINGS = (
    """7710482 $3.25 2,480,100 -12 555-0188 03/11/2031 6:05 45% XK42 a.example/red-gate %d
    %(n)s https://a.example/B_(c)?d=1 li.wu@a.example {name} {{user.id}} ${HOME} 👩🏽‍🚀 ⏳
    `ls` Привет 21℃ 40㎡ №7 ₩900 $-7 0x1F Hotels.example a.example?b=c https://a.example/?t=x==
    %lu %who% %@ --no-cache /etc/big/dog C:\\dog a/b/c snake_case getName 3*4 ....... ____ © :-) x²
    f(x) """.split()
    + ["5 USD", "R$ 8", "{{ a | b }}", "`a. B`"]
)


def with_model(translator, write):
    translator.translate_sentences = lambda sentences, **_: [write(s) for s in sentences]
    return translator


@pytest.mark.parametrize("thing", THINGS)
def test_a_thing_survives_a_model_that_copies_only_two_digits(thing, starter):
    seen = []

    def write(sentence):
        seen.append(sentence)
        return " ".join(re.findall(r"(?<!\S)(?:[A-Za-z]+|\d\d)(?!\S)", sentence)).upper()

    (result,) = with_model(starter, write).translate([f"Send {thing} to me now."], warn=len)
    assert result == f"SEND {thing} TO ME"
    assert re.fullmatch(r"Send \d\d to me now\.", seen[-1])  # one whole sentence


@pytest.mark.parametrize(
    "sentence, scripts, kept",
    [
        ("¿Well—isn't the U.S. dogs' well-known café, e.g. here, big… or...not?!", ["LATIN"], []),
        ("A 20-year-old came 3rd in the 1990s.", ["LATIN"], ["20", "3", "1990"]),
        ("Call it 'a dog' (or **two**).", ["LATIN"], ["'", "'", "(", "**", "**", ")"]),
        ("Use *args and {name}'s dog❤️ now.", ["LATIN"], ["*args", "{name}", "❤️"]),
        ("Hola,¿tú? I don´t or don‘t –dijo– pre- and were--", ["LATIN"], []),
        ("El 3.º y la 1ª", ["LATIN"], ["3.º", "1"]),
        ("A study² of H₂O in km² is big¹.", ["LATIN"], ["²", "H₂O", "km²", "¹"]),
        ("Say &quot;go on&quot; now", ["LATIN"], ["&quot;", "&quot;"]),
        ('<b>Name:</b>Al [is](a.png "A b")', ["LATIN"], ["<b>", "</b>", "[", '](a.png "A b")']),
        ("Привет, как дела? Вот a.ru!", ["CYRILLIC"], ["a.ru"]),
        ("मैं कल जाऊँगा।", ["DEVANAGARI"], []),
        ("أين الكتاب، يا صديقي؟", ["ARABIC"], []),
        ("我有3只猫，请看a.cn吧。", ["CJK"], ["3", "a.cn"]),
        ("ฉันมีแมว3ตัว", ["THAI"], ["3"]),
    ],
)
def test_plain_words_are_text_in_any_script(sentence, scripts, kept):
    assert [text for kind, text in take_apart(sentence, set(scripts)) if kind != "text"] == kept


def test_no_run_of_symbols_digits_and_letters_changes_in_silence(starter):
    rng = random.Random(0)
    signs = [*string.punctuation, *"₩©°±§¿…–«»“’é🙂\x07"]

    def careless(sentence):  # it keeps whole words and numbers, and spoils all else
        return re.sub(r"[^\s\w]|_|(?<=\d)[a-zé]|[a-zé](?=\d)", "", sentence).swapcase()

    def run():  # a symbol or digit inside it makes it no word; see above for what may stand around
        middle = rng.choices([*signs, *string.digits, *"abcdXYZ"], k=rng.randrange(6))
        middle.insert(rng.randint(0, len(middle)), rng.choice("#$%&+/=@\\^|7"))
        return rng.choice("aZ5$#/") + "".join(middle) + rng.choice("aZ5%=/")

    runs, warnings = [run() for _ in range(1000)], []
    texts = [f"Please send {run} to me." for run in runs]
    outputs = with_model(starter, careless).translate(texts, warn=warnings.append)
    assert outputs == [f"pLEASE SEND {run} TO ME" for run in runs] and not warnings
    with_model(starter, lambda _: "Nothing.").translate(texts, warn=warnings.append)
    assert all(run in warning for run, warning in zip(runs, warnings, strict=True))


def test_a_stand_in_may_not_gain_an_ending_but_a_percentage_may_gain_a_space(starter):
    with_model(starter, lambda s: s.replace("23", "23rd").replace("%", " %"))
    assert starter.translate(["See a.example at 5% now."]) == ["See a.example at 5% now."]


@pytest.mark.parametrize("thing", [*THINGS, "%1", "%", "5%", "5 %"])
def test_the_spaces_around_a_thing_stay(thing, starter):
    text = f"Send {thing} to me."
    assert with_model(starter, str).translate([text]) == [text]


def test_a_numbered_placeholder_is_not_joined_to_a_word_as_a_percent_sign_is(starter):
    with_model(starter, lambda s: s.replace(" %", "%"))
    assert starter.translate(["Move %1 to %2."]) == ["Move %1 to %2."]


def test_things_follow_their_stand_ins_and_marks_keep_their_order(starter):
    with_model(starter, lambda s: re.sub(r'Give (\d+) to (\d+) " now"', r"\2 gets \1 « ya»", s))
    text = "Give {a} to {b} [now](https://a.example) or on the 23rd."
    assert starter.translate([text]) == ["{b} gets {a} [ya](https://a.example) or on the 23rd."]


def test_a_marked_word_is_translated_as_the_plain_word_is(starter):
    marked = ["The **dog** is big.", "The <i>dog</i> is big.", 'The "dog" is big.']
    expected = ["El **perro** es grande.", "El <i>perro</i> es grande.", 'El "perro" es grande.']
    assert starter.translate(marked) == expected


def test_what_is_still_lost_is_named_with_its_line(starter, monkeypatch, capsys):
    def forgetful(self, sentences, **_):
        return [re.sub(r' [$\d.]+|(?<=\w)"', "", sentence) for sentence in sentences]

    monkeypatch.setattr(translate.Translator, "translate_sentences", forgetful)
    text = "Fine.\n" + "\n" * 150_000 + "Pay $3.25 now.\nIt is **very** big.\nΚαλημέρα.\n"
    monkeypatch.setattr("sys.stdin", io.TextIOWrapper(io.BytesIO(text.encode())))
    monkeypatch.setattr("sys.argv", ["translate.py", "--model", "starter"])
    translate.command()
    out, err = capsys.readouterr()
    assert out.splitlines()[-3:] == ["Pay now.", "It is very big.", "Καλημέρα."]
    assert err.splitlines() == [
        "warning: line 150002: the translation lost or repeated $3.25",
        "warning: line 150003: the translation lost or repeated **  **",
        "warning: line 150004: text in a script that this model never saw is copied",
    ]


def test_a_long_sentence_is_not_cut_through_a_thing(starter):
    starter.max_length, code = 10, "`a, b, c, d, e, f, g, h, i, j, k, l, m, n, o`"
    text = f"The old dog sees the red house and {code} and the cat sees the old table"
    assert code in with_model(starter, str.upper).translate([text])[0]


def test_the_real_model_keeps_them_and_raw_turns_it_off(run_main):
    text = "The code is 7710482093."
    assert "7710482093" in run_main(translate, "--model", "starter", text)
    address = "Write to the.red.house@big-dog.example today."
    assert address.split()[2] in run_main(translate, "--model", "starter", address)
    assert address.split()[2] not in run_main(translate, "--model", "starter", "--raw", address)
