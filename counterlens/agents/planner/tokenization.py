"""Word tokenization, spelling correction, and the spans that can be copied as parameters."""

import re
import unicodedata
from collections.abc import Container, Iterator, Sequence
from functools import lru_cache

from counterlens.programs.inflection import singularize

Words = tuple[str, ...]

MAX_WORDS = 48
MAX_SPAN_LENGTH = 5  # words in a copied parameter
NUM_SPAN_FORMS = 3  # verbatim, singular, and with the first word as a present participle

_WORD_PATTERN = re.compile(r"'s\b|\d+(?:[./:+]\d+)+|\w+(?:-\w+|'(?!s\b)\w+)*|[,.?:%$€£]")
_VULGAR_FRACTION_PATTERN = re.compile("[¼-¾⅐-⅞]")
_THOUSANDS_SEPARATOR_PATTERN = re.compile(r"(?<=\d),(?=\d{3}\b)")
_NEGATIVE_CONTRACTION_PATTERN = re.compile(r"\b(is|are|was|were|do|does|did|has|have)n'?t\b")
_KEYBOARD_ROWS = "qwertyuiop asdfghjkl zxcvbnm"


def split_words(text: str) -> Words:
    """Return the lowercase words of `text`, without trailing punctuation, which users often omit.

    A number such as 2.5, 1,200 or 3/4 is one word, and "isn't" becomes "is not".
    """
    text = _VULGAR_FRACTION_PATTERN.sub(r" \g<0>", text)  # NFKC would turn 1½ into 11/2
    normalized = unicodedata.normalize("NFKC", text).lower().replace("’", "'").replace("\N{FRACTION SLASH}", "/")
    normalized = _THOUSANDS_SEPARATOR_PATTERN.sub("", normalized)
    normalized = _NEGATIVE_CONTRACTION_PATTERN.sub(r"\1 not", normalized)
    return tuple(" ".join(_WORD_PATTERN.findall(normalized)).rstrip(",.?: ").split())


@lru_cache(maxsize=65536)
def get_span_forms(span: Words) -> tuple[str, str, str]:
    """Return the verbatim, singular and participle forms of `span`."""
    text = " ".join(span)
    return text, singularize(text).strip() or text, " ".join([to_participle(span[0]), *span[1:]])


def to_participle(verb: str) -> str:
    """Return the present participle of `verb`: wear and wears → wearing, sits → sitting, rides → riding."""
    stem = re.sub("ie$", "y", singularize(verb))
    if re.fullmatch("[^aeiou]*[aeiou][^aeiouwxy]", stem):
        return f"{stem}{stem[-1]}ing"
    return re.sub("(?<=[^e])e$", "", stem) + "ing"


def find_copy_indices(parameter: str, words: Words) -> list[int]:
    """Return every index for which `decode_copy_index` gives `parameter` from `words`."""
    length = parameter.count(" ") + 1
    if length > MAX_SPAN_LENGTH:
        return []
    return [
        (start * MAX_SPAN_LENGTH + length - 1) * NUM_SPAN_FORMS + form_index
        for start in range(len(words) - length + 1)
        for form_index, text in enumerate(get_span_forms(words[start : start + length]))
        if text == parameter
    ]


def decode_copy_index(index: int, words: Words) -> str:
    """Return the span of `words` at `index`, a flat index over (start, length, form)."""
    span_index, form_index = divmod(index, NUM_SPAN_FORMS)
    start, end_offset = divmod(span_index, MAX_SPAN_LENGTH)
    return get_span_forms(words[start : start + end_offset + 1])[form_index]


def generate_typos(word: str) -> Iterator[str]:
    """Yield `word` with one typo. Short words get fewer kinds of typo, since most would be other words."""
    for index, letter in enumerate(word):
        prefix, suffix = word[:index], word[index + 1 :]
        yield prefix + letter * 2 + suffix
        if suffix:
            yield prefix + suffix[0] + letter + suffix[1:]
        if len(word) > 4 and index:
            yield prefix + suffix
        key_index = _KEYBOARD_ROWS.find(letter)
        if len(word) > 6 and key_index >= 0:
            adjacent_keys = _KEYBOARD_ROWS[max(key_index - 1, 0) : key_index + 2].strip()
            yield from (prefix + key + suffix for key in adjacent_keys if key != letter)


class SpellingCorrector:
    """Corrects an out-of-vocabulary word that is one typo away from a known word.

    Args:
        known_words: The possible corrections, in descending order of frequency. The most frequent wins a tie.
        dictionary: Other valid words, which are left unchanged.
    """

    def __init__(self, known_words: Sequence[str], dictionary: Container[str]) -> None:
        self._known_words = set(known_words)
        self._dictionary = dictionary
        self._corrections = {
            typo: word for word in reversed(known_words) if len(word) > 1 for typo in generate_typos(word)
        }

    def correct_words(self, words: Words) -> Words:
        """Return `words` with their typos corrected."""
        return tuple(
            self._corrections[word] if word in self._corrections and not self._is_valid_word(word) else word
            for word in words
        )

    def _is_valid_word(self, word: str) -> bool:
        return any(form in self._known_words or form in self._dictionary for form in (word, singularize(word)))
