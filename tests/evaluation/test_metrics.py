import pytest
from hypothesis import given
from hypothesis import strategies as st

from counterlens.evaluation import metrics


@pytest.mark.parametrize(
    ("answer", "gold"),
    [
        ("12.50", "12.5"),
        ("12,5", "12.5"),
        ("$12.50", "12.5"),
        ("50%", "50"),
        ("1995.", "1995"),
        ("1,000", "1000"),
        ("Two.", "2.0"),
        ("2.50 kg", "2.5kg"),
        (".5", "0.5"),
        ("\N{MINUS SIGN}5", "-5"),
        ("Yes", "TRUE"),
        ("**No**", "no"),
        ("No.", "False"),
        ("Yes, there is a notice", "yes"),
        ("No there is not", "no"),
        ("The answer is: B", "B"),
        ("Answer: **cat**", "cat"),
        ("B\nBecause A is too small", "B"),
        ("(B) purple", "B"),
        ("a.", "A"),
        ("A T-shirt", "t shirt"),
        ('"Café"', "cafe\N{COMBINING ACUTE ACCENT}"),
        ("31/01/2024", "2024-01-31"),
        ("2024-01-31", "Jan 31st, 2024"),
        ("01-02-2024", "01/02/2024"),
        ("A+", "A+"),
    ],
)
def test_normalized_match_accepts_an_equivalent_answer(answer, gold):
    assert metrics.score_normalized_match(answer, [gold]) == 1


@pytest.mark.parametrize(
    ("answer", "gold"),
    [
        ("5", "-5"),
        ("$5", "-$5"),
        ("5 °C", "-5 °C"),
        ("A+", "A-"),
        ("A+", "A"),
        ("A-", "A"),
        ("C", "C++"),
        ("<5", ">5"),
        ("$5", "€5"),
        ("", "A"),
        ("the", "A"),
        ("?", "!"),
        ("A dog", "A"),
        ("A or B", "A"),
        ("A, B", "A"),
        ("vitamin", "vitamin A"),
        ("125", "12,5"),
        ("1.5", "15"),
        ("1/2", "1-2"),
        ("256", "00256"),
        ("2024-02-01", "01/02/2024"),
        ("31/01/2024 14:00", "31/01/2024 15:00"),
        ("No parking", "no"),
        ("No. 5", "no"),
        ("12345678901234567891", "12345678901234567892"),
    ],
)
def test_normalized_match_rejects_a_different_answer(answer, gold):
    assert metrics.score_normalized_match(answer, [gold]) == 0


@given(st.text(st.characters(categories=["L", "N"]), min_size=1), st.integers(1, 10**6))
def test_normalized_match_is_reflexive_and_keeps_signs(text, number):
    assert metrics.score_normalized_match(text, [text]) == 1
    assert metrics.score_normalized_match(f"{text} {number}", [f"{text} {-number}"]) == 0


@pytest.mark.parametrize(
    ("answer", "expected_letter"),
    [
        ("The answer is **B** because A is wrong", "B"),
        ("Option A is wrong, so the answer is: C.", "C"),
        ("A dog is there, so the answer is C.", "C"),
        ("The answer is A because it is red", "A"),
        ("B is correct", "B"),
        ("(D) the last", "D"),
        ("G. the seventh", "G"),
        ("b", "B"),
        ("Answer: A dog", None),
        ("I do not know", None),
        ("U.S. flag", None),
    ],
)
def test_parse_choice_letter_finds_the_chosen_letter(answer, expected_letter):
    assert metrics.parse_choice_letter(answer) == expected_letter


@pytest.mark.parametrize(
    ("scorer", "answer", "gold", "expected_score"),
    [
        (metrics.score_exact_match, "Yes.", ["yes"], 1),
        (metrics.score_exact_match, "yes, it is", ["yes"], 0),
        (metrics.score_pope, "Yes, there is a notice", ["yes"], 1),
        (metrics.score_pope, "There is not one. Yes", ["no"], 1),
        (metrics.score_pope, "**No**", ["no"], 1),
        (metrics.score_mme, "Maybe yes", ["Yes"], 0),
        (metrics.score_mme, "**Yes**", ["Yes"], 1),
        (metrics.score_vqa_accuracy, "The cat", ["cat"] * 2 + ["dog"] * 8, 0.6),
        (metrics.score_anls, "kitten", ["sitting", "dog"], 1 - 3 / 7),
        (metrics.score_anls, " New  York", ["new york"], 1),
        (metrics.score_anls, "abcde", ["abxyz"], 0),
        (metrics.score_relaxed_accuracy, "105", ["100"], 1),
        (metrics.score_relaxed_accuracy, "105.1", ["100"], 0),
        (metrics.score_relaxed_accuracy, "-100", ["100"], 0),
        (metrics.score_relaxed_accuracy, "32%.", ["32.8"], 1),
        (metrics.score_relaxed_accuracy, "Peru.", ["peru"], 1),
        (metrics.score_rounded_match, "0.28", ["5/18"], 1),
        (metrics.score_rounded_match, "$5025", ["5,025"], 1),
        (metrics.score_rounded_match, "1/0", ["1"], 0),
        (metrics.score_rounded_match, "5", ["-5"], 0),
        (metrics.score_alphanumeric_match, "ab-123 c", ["AB123C"], 1),
        (metrics.score_amount, "3.9", ["RM 3.90"], 1),
        (metrics.score_amount, "39.0", ["3.90"], 0),
        (metrics.score_date, "04-03-18", ["04/03/18"], 1),
        (metrics.score_date, "2018-03-04", ["04/03/18"], 1),
        (metrics.score_date, "2018-04-03", ["04/03/18"], 0),
    ],
)
def test_a_scorer_follows_its_benchmarks_rule(scorer, answer, gold, expected_score):
    assert scorer(answer, gold) == pytest.approx(expected_score)
