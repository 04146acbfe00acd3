"""Splitting a user's text into a question, options and further questions."""

import pytest
from hypothesis import given
from hypothesis import strategies as st

from counterlens.agents.planner.question_parser import (
    ItemList,
    expand_image_references,
    find_image_filters,
    find_item_list,
    parse_question,
)

OPTION_STRATEGY = st.sampled_from(["red", "a fire truck", "2.5", "1,200", "St. Louis", "None of the above", "$3"])


@given(
    st.lists(OPTION_STRATEGY, min_size=2, max_size=9),
    st.sampled_from(["({}) ", "{}. ", "{}) ", "{}: ", "[{}] "]),
    st.sampled_from([str.upper, str.lower]),
    st.sampled_from([" ", "\n", "\r\n", ", ", "; "]),
    st.sampled_from([" ", "\n", "\nOptions:\n"]),
    st.sampled_from(
        ["", "\nAnswer with the option's letter from the given choices directly.", " Answer with a letter."]
    ),
)
def test_lettered_options_are_extracted_in_any_style(options, style, change_case, separator, header, instruction):
    labels = "ABCDEFGHI"[: len(options)]
    lines = [style.format(change_case(label)) + option for label, option in zip(labels, options, strict=True)]
    parsed = parse_question(f"What is shown?{header}{separator.join(lines)}{instruction}")
    assert parsed.questions == ("What is shown?",)
    assert (parsed.choices, parsed.choice_labels) == (tuple(options), tuple(labels))


@pytest.mark.parametrize(
    ("text", "question", "choices"),
    [
        ("Is the bus (a) red or (b) blue?", "Is the bus red or blue?", ("red", "blue")),
        ("When does it arrive? Options: 10:30 A.M.; 1:45 P.M..", "When does it arrive?", ("10:30 A.M.", "1:45 P.M.")),
        ("Who won? Choices: Ana, Ben or Kim", "Who won?", ("Ana", "Ben", "Kim")),
        ("Which has vitamin A. A. carrot B. rice", "Which has vitamin A.", ("carrot", "rice")),
        ("Is line (a) longer than line (b) here?", "Is line (a) longer than line (b) here?", ()),
        ("Is there a dog? Please answer yes or no.", "Is there a dog?", ()),
        ("Is the door open, yes or no?", "Is the door open?", ()),
        ("Hello! What color is the bus? Red or blue? Thanks", "What color is the bus, red or blue?", ()),
        ("What did Dr. J. Smith write?", "What did Dr. J. Smith write?", ()),
        ("Return address?", "Return address?", ()),
    ],
)
def test_stem_has_no_options_or_instructions(text, question, choices):
    parsed = parse_question(text)
    assert (parsed.context, parsed.questions, parsed.choices) == ((), (question,), choices)


@pytest.mark.parametrize(
    ("text", "context", "questions"),
    [
        ("Is there a dog? What animal is it?", (), ("Is there a dog?", "What animal is it?")),
        ("Is it red and how big is it?", (), ("Is it red?", "how big is it?")),
        ("1. Is it red?\n2. Is it big?", (), ("Is it red?", "Is it big?")),
        ("Is the cup red and white?", (), ("Is the cup red and white?",)),
        ("Will has $5. Can he afford a pen?", ("Will has $5.",), ("Can he afford a pen?",)),
    ],
)
def test_several_questions_are_split_and_premises_are_not(text, context, questions):
    parsed = parse_question(text)
    assert (parsed.context, parsed.questions) == (context, questions)


@pytest.mark.parametrize(
    ("question", "expected"),
    [
        ("Is this coffee, tea or milk?", ItemList("Is this coffee", ("tea",), "or", "milk?")),
        ("What color is it, red, tan, or blue?", ItemList("What color is it, red", ("tan",), "or", "blue?")),
        ("What color is it, red or blue?", None),
        ("In this picture, is the bus red or blue?", None),
    ],
)
def test_find_item_list(question, expected):
    assert find_item_list(question) == expected


@pytest.mark.parametrize(
    ("question", "expected"),
    [
        ("What is in the 2nd photo?", ["image 2"]),
        ("Is image 3 brighter than the last picture?", ["image 3", "last image"]),
        ("Are there more dogs in the first picture than in the second?", ["image 1", "image 2"]),
        ("Is there a cat in both photos?", ["image 1", "image 2"]),
        ("What is the second picture on the wall?", []),
        ("Which runner is the first?", []),
    ],
)
def test_find_image_filters(question, expected):
    assert find_image_filters(expand_image_references(question)) == expected


@given(
    st.text()
    | st.lists(st.sampled_from(["A.", "B.", "(a)", "(b)", "or", "Options:", "?", "\n", "is", ","])).map(" ".join)
)
def test_any_text_has_at_least_one_question(text):
    assert parse_question(text).questions
