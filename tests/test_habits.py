"""Casual typing is repaired from the training text alone, in whatever language that is."""

import pytest

from transformer_translator.habits import conform, writing_habits

ENGLISH = [
    "I can't go.",
    "Can you go?",
    "Do you see Turkey?",
    "Do it.",
    "So we're here.",
    "We were.",
]
SPANISH = ["Sí.", "¿Dónde está?", "Veo esta casa.", "Hola, ¿cómo estás?", "Ya está aquí el niño."]
PORTUGUESE = ["Como se diz não?", "Eu não sei.", "Eu vou."]


@pytest.mark.parametrize(
    "corpus, typed, expected",
    [
        (ENGLISH, "i cant sleep", "I can't sleep."),
        (ENGLISH, "You cant.", "You can't."),
        (ENGLISH, "can you sleep", "Can you sleep?"),
        (ENGLISH, "do you sleep", "Do you sleep?"),
        (ENGLISH, "do it now", "Do it now."),  # the longest opening decides
        (ENGLISH, "can you sleep!", "Can you sleep!"),
        (ENGLISH, "they were in turkey", "They were in Turkey."),  # "were" is a word too
        (ENGLISH, "I ate turkey.", "I ate turkey."),  # typed with care, so it is meant
        (["Ask Mr G now."], "add 5 g", "Add 5 g."),
        (SPANISH, "veo 2 nino", "Veo 2 niño."),
        (SPANISH, "donde esta el nino", "¿Dónde está el niño?"),
        (SPANISH, "dónde vives", "¿Dónde vives?"),
        (SPANISH, "Donde vives?", "¿Dónde vives?"),
        (SPANISH, "hola como estas", "Hola, ¿cómo estás?"),
        (SPANISH, "veo aqui esta mesa", "Veo aquí esta mesa."),
        (PORTUGUESE, "como se diz isso nao", "Como se diz isso não?"),
        (ENGLISH, "como se diz isso", "Como se diz isso."),
    ],
)
def test_what_a_hurried_typist_left_out_is_put_back(corpus, typed, expected):
    assert conform(typed, **writing_habits(corpus * 3)) == expected


def test_a_corpus_in_lower_case_without_stops_gets_neither():
    assert conform("a dog runs", **writing_habits(["a cat sleeps"] * 3)) == "a dog runs"
