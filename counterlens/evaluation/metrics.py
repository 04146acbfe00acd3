"""The benchmarks' scorers. Each compares one answer with its gold answers and returns a score from 0 to 1."""

import re
import unicodedata
from collections.abc import Sequence
from datetime import date
from decimal import Decimal
from fractions import Fraction
from statistics import mean

from rapidfuzz.distance import Levenshtein

from counterlens.datasets.values import find_quantities, parse_dates, parse_quantity
from counterlens.programs.inflection import NUMBER_WORDS

Gold = Sequence[str]

ANLS_THRESHOLD = 0.5
RELAXED_TOLERANCE = Decimal("0.05")

_DIGITS_BY_WORD = {word: str(number) for number, word in enumerate(NUMBER_WORDS)} | {"none": "0"}
_SYNONYMS = _DIGITS_BY_WORD | {"true": "yes", "false": "no"}
_ARTICLES = {"a", "an", "the"}
_ANSWER_PREFIX = re.compile(r"^(?:the )?(?:(?:correct|right|final) )?answer(?: is:?|:)\s+", re.IGNORECASE)
_YES_NO_WITH_REASON = re.compile(
    r"(yes|no)(?:\s*[,.;:!(\n\N{EM DASH}]|\s+-\s|\s+(?:there|it|the|this|that|he|she|they|i|because)\b)(?!\s*\d+$)"
)
# A letter is not part of a word or a grade (A+), one of several (A or B), or the article in "A dog".
_LETTER = (
    r"\(?([A-Z])(?![\w'+]|-\S|-?$(?<=-)|\.[A-Z]\b)(?!\)?\s*(?:,|/|or|and)\s*\(?[A-Z](?:[.),]|\s*$))"
    r"(?!(?<=[AI]) (?!because|since|as\b|is\b|which)[a-z])"
)
_LETTER_PATTERNS = (
    re.compile(rf"^{_LETTER}(?=[.):,]|[ \t]*(?:\n|$)| [-(]| (?:because|since|is (?:the )?(?:correct|right|answer)))"),
    re.compile(rf"(?i:answer)(?i: is| would be)?[:\s]+(?i:option )?{_LETTER}"),
    re.compile(rf"(?i:option|choice)(?: is:?|:)\s*{_LETTER}"),
    re.compile(rf"^(?i:option|choice) {_LETTER}(?! is (?:not|wrong|incorrect))"),
)
# A number with its sign, a word, or a symbol that changes the meaning (A+, A-, C#, <5, 1/2).
_TOKEN = re.compile(r"(?:(?<!\w)-)?\d+(?:[.,:/-]\d+)*|[^\W\d_]+|(?<=\w)-(?!\s*\w)|[^\w\s.,;:!?'\"()\[\]{}/\\-]")


def score_exact_match(answer: str, gold: Gold) -> float:
    """GQA: `answer` equals one of `gold`, ignoring case and a final period."""
    return float(answer.strip().lower().removesuffix(".") in (text.lower().removesuffix(".") for text in gold))


def normalize_vqa_answer(text: str) -> str:
    """Return `text` without case, punctuation or articles, and with numbers as digits. 1.5 stays; 1,000 is 1000."""
    text = re.sub(r"(?<=\d),(?=\d)|\.(?!\d)|\?", "", text.lower()).replace("'s", " 's")
    words = re.sub(r"""[;/\[\]"{}()=+\\_\-><@`,!]""", " ", text).replace("n't", "nt").split()
    return " ".join(_DIGITS_BY_WORD.get(word, word) for word in words if word not in _ARTICLES)


def score_vqa_accuracy(answer: str, gold: Gold) -> float:
    """VQA: the mean of min(1, matches of `answer` / 3) over the leave-one-out subsets of `gold`.

    Fewer than four gold answers could not give a full score, so any one of them is accepted.
    """
    matches = [normalize_vqa_answer(text) == normalize_vqa_answer(answer) for text in gold]
    if len(gold) < 4:
        return float(any(matches))
    return mean(min(1, (sum(matches) - held_out) / 3) for held_out in matches)


def score_normalized_match(answer: str, gold: Gold) -> float:
    """Custom data: `answer` means one of `gold`.

    Case, articles, Markdown and sentence punctuation are ignored, and signs and symbols are not. Numbers and dates
    are compared by value. A reason may follow a yes, a no or a letter.
    """
    return float(any(_is_equivalent(answer, expected) for expected in gold))


def is_pope_positive(answer: str) -> bool:
    """Return whether the first sentence of `answer` has neither "no" nor "not"."""
    return not {"no", "not"} & set(_strip_markdown(answer).partition(".")[0].replace(",", " ").lower().split())


def score_pope(answer: str, gold: Gold) -> float:
    """POPE: `answer` is positive exactly if `gold` is yes."""
    return float(is_pope_positive(answer) == (gold[0] == "yes"))


def score_mme(answer: str, gold: Gold) -> float:
    """MME: the yes or no in the first four characters of `answer` equals `gold`."""
    predicted = next((word for word in ("yes", "no") if word in _strip_markdown(answer).lower()[:4]), None)
    return float(predicted == gold[0].lower())


def parse_choice_letter(answer: str) -> str | None:
    """Return the letter that `answer` starts with or states as its choice, and not one that it only mentions."""
    text = _strip_markdown(answer)
    if match := re.fullmatch(r"\(?([a-z])[.)]?", text):
        return match[1].upper()
    return next((match[1] for pattern in _LETTER_PATTERNS if (match := pattern.search(text))), None)


def score_choice_letter(answer: str, gold: Gold) -> float:
    """Multiple choice: the letter that `answer` chooses equals `gold`."""
    return float(parse_choice_letter(answer) == gold[0])


def score_anls(answer: str, gold: Gold) -> float:
    """DocVQA and ST-VQA: the best normalized Levenshtein similarity of `answer` to `gold`, or 0 if it is below 0.5."""
    predicted = " ".join(answer.lower().split())
    similarity = max(Levenshtein.normalized_similarity(predicted, " ".join(text.lower().split())) for text in gold)
    return similarity if similarity >= ANLS_THRESHOLD else 0.0


def score_relaxed_accuracy(answer: str, gold: Gold) -> float:
    """ChartQA: `answer` is within 5% of a number in `gold`, or else matches exactly. Units are ignored."""
    predicted = parse_quantity(answer.strip().removesuffix("."))
    for expected in filter(None, map(parse_quantity, gold)):
        if predicted and abs(predicted.value - expected.value) <= RELAXED_TOLERANCE * abs(expected.value):
            return 1.0
    return score_exact_match(answer, gold)


def score_rounded_match(answer: str, gold: Gold) -> float:
    """TabMWP: the number or fraction `answer` equals one of `gold` to two decimals, or else its text matches."""
    predicted = _round_number(answer)
    if predicted is not None and predicted in map(_round_number, gold):
        return 1.0
    return score_normalized_match(answer, gold)


def score_alphanumeric_match(answer: str, gold: Gold) -> float:
    """License plates: `answer` has the letters and digits of one of `gold`, ignoring case."""
    return float(_keep_alphanumerics(answer) in map(_keep_alphanumerics, gold))


def score_amount(answer: str, gold: Gold) -> float:
    """SROIE totals: `answer` holds one number, which equals that of one of `gold`. The currency is ignored."""
    predicted = [quantity.value for quantity in find_quantities(answer)]
    return float(bool(predicted) and any(predicted == [value for value, *_ in find_quantities(text)] for text in gold))


def score_date(answer: str, gold: Gold) -> float:
    """SROIE dates: `answer` equals one of `gold` without separators, or is its ISO form, with the day read first."""
    iso_dates = [next(iter(dates.values())).isoformat() for dates in map(parse_dates, gold) if dates]
    return score_alphanumeric_match(answer, [*gold, *iso_dates])


def _strip_markdown(text: str) -> str:
    return re.sub(r"(?<!\w)(\*{1,3}|_{1,3}|`)(\S(?:.*?\S)?)\1(?!\w)", r"\2", text).strip()


def _keep_alphanumerics(text: str) -> str:
    return "".join(filter(str.isalnum, text.casefold()))


def _round_number(text: str) -> Fraction | None:
    parts = [parse_quantity(part) for part in text.strip().removesuffix(".").split("/")]
    values = [Fraction(part.value) for part in parts if part]
    if len(values) != len(parts) or len(values) > 2 or 0 in values[1:]:
        return None
    return round(values[0] / values[1] if len(values) == 2 else values[0], 2)


def _clean_answer(text: str) -> str:
    text = unicodedata.normalize("NFC", _strip_markdown(text)).replace("\N{MINUS SIGN}", "-").replace("’", "'")
    return _ANSWER_PREFIX.sub("", text).removesuffix(".").strip('"“” ')


def _tokenize_answer(text: str) -> list[str | Decimal]:
    """Split `text` into words, symbols and numbers. A number with a leading zero is a code, so it stays text."""
    text = re.sub(r"(?<![\w.])\.(?=\d)", "0.", text.casefold().replace("'", ""))
    text = re.sub(r"(?<!\w)-([^\w\s])(?=\d)", r"\1-", text)  # -$5 is $-5
    words = _TOKEN.findall(text)
    words = [word for word in words[:-1] if word not in _ARTICLES] + words[-1:]  # "vitamin A" ends in no article
    tokens: list[str | Decimal] = []
    for word in words:
        word = _SYNONYMS.get(word, word)
        quantity = None if re.match(r"0\d", word) else parse_quantity(word)
        tokens.append(quantity.value if quantity else word)
    return tokens or list(text)


def _parse_bare_date(text: str) -> set[date]:
    """Return the dates that `text` may mean, if it is a date and nothing else. A two-digit year comes last."""
    dates = parse_dates(text) if len(re.findall(r"\d+|[^\W\d]{3,}", text)) == 3 else {}
    return {value for order, value in dates.items() if order != "ymd"} or set(dates.values())


def _is_equivalent(answer: str, expected: str) -> bool:
    predicted = _clean_answer(answer)
    expected = _clean_answer(expected)
    expected_tokens = _tokenize_answer(expected)
    if not predicted:
        return False
    if _tokenize_answer(predicted) == expected_tokens:
        return True
    if re.fullmatch("[A-Z]", expected):
        return parse_choice_letter(answer) == expected
    if expected_dates := _parse_bare_date(expected):
        return expected_dates <= _parse_bare_date(predicted)
    if match := _YES_NO_WITH_REASON.match(predicted.lower()):
        return [match[1]] == expected_tokens
    first = parse_quantity(predicted)
    second = parse_quantity(expected)
    if first and second and not any(re.match(r"0\d", quantity.digits) for quantity in (first, second)):
        return first.value == second.value and (first.unit == second.unit or not (first.unit and second.unit))
    return False
