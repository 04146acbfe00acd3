import pytest
from hypothesis import given
from hypothesis import strategies as st

from counterlens.agents.candidates import CandidateSet, QuestionType, get_value_key, parse_answer, parse_value


@pytest.mark.parametrize(
    ("text", "expected"),
    [
        ("Yes.", True),
        ("No, there is none.", False),
        ("No smoking", "No smoking"),
        ("Three.", 3),
        ("$1,200.50", 1200.5),
        ("-4", -4),
        ("007", "007"),
        ("Red.", "Red"),
        ("The bus is a purple one.", "The bus is a purple one."),
    ],
)
def test_an_answer_text_gives_its_value(text, expected):
    value = parse_value(text)
    assert (value, type(value)) == (expected, type(expected))


@pytest.mark.parametrize("text", ["B", "(b)", "The answer is B.", "Answer: B", "B. A dog", "dogs"])
def test_a_lettered_answer_gives_the_text_of_its_option(text):
    assert parse_answer(text, CandidateSet(QuestionType.CHOICE, ("a cat", "a dog"), ("A", "B"), True)) == "a dog"


def test_value_keys_join_spellings_and_separate_types():
    assert get_value_key("Sofas") == get_value_key("a couch")
    assert get_value_key("two") == get_value_key(2)
    assert get_value_key(True) != get_value_key(1)


@given(st.text())
def test_any_text_has_a_json_value(text):
    assert isinstance(parse_value(text), bool | int | float | str)
