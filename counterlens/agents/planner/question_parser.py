"""Splits a user's text into the question itself, its answer options, and any further questions."""

import re
from collections.abc import Sequence
from dataclasses import dataclass
from itertools import pairwise
from typing import NamedTuple

from counterlens.programs.schema import LAST_IMAGE

WH_WORDS = r"what|whats|which|who|whos|whom|whose|where|wheres|when|why|how"
AUXILIARY_VERBS = r"is|are|was|were|do|does|did|can|could|has|have|will|would|should"
_COMMAND_VERBS = r"count|describe|tell|name|list|read|explain|identify|write|give|transcribe|translate|summari[sz]e"
_CONNECTIVES = r"(?:(?:and|also|then|so|now|please|if so|if not|if yes),? )*"
_QUESTION_START = re.compile(rf"{_CONNECTIVES}(?:{WH_WORDS}|{AUXILIARY_VERBS}|{_COMMAND_VERBS})\b", re.I)
_COMMAND_START = re.compile(rf"{_CONNECTIVES}(?:{_COMMAND_VERBS})\b", re.I)
_WH_WORD = re.compile(rf"\b(?:{WH_WORDS})\b", re.I)
_WH_QUESTION_START = re.compile(rf"(?:(?:in|on|at|of) )?(?:{WH_WORDS})\b", re.I)
# A period after an initial, a title or "no" does not end a sentence.
_SENTENCE_BOUNDARY = re.compile(
    r"(?<=[?!])\s+|(?<=\.)(?<!\b[a-z]\.)(?<!\b(?:mr|ms|dr|st|vs|no)\.)(?<!\bmrs\.)\s+|\s*\n\s*"
    rf"|;\s+(?=(?:{WH_WORDS}|{AUXILIARY_VERBS})\b)",
    re.I,
)
_CLAUSE_BOUNDARY = re.compile(
    r",? (?:and|but)(?: also|,? if so,?)? "
    rf"(?=(?:{WH_WORDS})\b|(?:is|are|does|do|can) (?:there|it|he|she|they|you|the|this|that|his|her|its)\b)",
    re.I,
)
_INSTRUCTION = re.compile(
    r"\(?(?:please,? |just |only |then )*"
    r"(?:answer|reply|respond|output|return|simplify|round (?:your|to|the)|be (?:brief|concise)|keep (?:it|your answer)"
    r"|(?:select|choose|pick) (?:one|from|the (?:\w+ ){0,2}(?:option|answer|letter|choice))"
    r"|(?:give|write|provide|state|use|say) (?:me )?(?:only |just )?"
    r"(?:your answer|the (?:\w+ )?(?:answer|letter|option)|a (?:single|short|number)|one word|yes or no)"
    r"|(?:in )?(?:one|a single) word|yes or no\W*$|(?:letter|number) only|no explanation|thanks?(?: you)?\W*$"
    r"|read the (?:following )?\w+(?: below| carefully)?\.$"
    r"|(?:hi|hello|hey)(?: there)?\W*$|(?:can|could) you help(?: me)?\W*$)(?!\w)",
    re.I,
)
_INSTRUCTION_SUFFIX = re.compile(
    r"(?:,| -)? \(?(?:please )?(?:answer (?:with |in )?)?(?:yes or no|yes/no)\)?(?=\W*$)"
    r"|(?:,| -)? \(?(?:please )?(?:answer (?:with |in )|in )(?:one|a single) word\)?(?=\W*$)",
    re.I,
)
_LINE_NUMBER = re.compile(r"(?:^|(?<=\? ))\d[.)] (?=.*\?)", re.M)  # of a numbered list of questions
_OPTIONS_HEADER = re.compile(r"\b(?:options|choices|possible answers|choose from)(?: are)?\s*:\s*", re.I)
_LABEL_STYLES = (r"\({}\)", r"\[{}\]", r"{}\)", r"{}\.(?=\s)", r"{}:(?=\s)")
_LABEL_ALPHABETS = ("ABCDEFGHIJKLMNOPQRSTUVWXYZ", "abcdefghijklmnopqrstuvwxyz", "123456789")
_TRAILING_SEPARATOR = re.compile(r"(?:[\s,;]+or)?[\s,;?]*$")
_LIST_TAIL = re.compile(r"(?:(?P<penultimate>.+?) )??(?P<conjunction>or|and) (?P<last>.+)", re.I)
_CLAUSE_START = re.compile(rf"(?:{WH_WORDS}|{AUXILIARY_VERBS}|that|if|please)\b", re.I)
_MAX_ITEM_WORDS = 6
_SIMPLIFICATIONS = [
    (re.compile(pattern, re.I), replacement)
    for pattern, replacement in [
        (r" (?:over (?:there|here)|on display|(?:around|anywhere) here)\b", ""),
        (r"(left|right|side) of (?:the )?cent(?:er|re)(?=\W*$)", r"\1"),
        (r"^((?:is|are) there .*) around(?=\W*$)", r"\1"),
        (r",? ?from (?:the (?:viewer|camera)['’]s|my|your|our) (?:perspective|point of view|viewpoint),? ?", ""),
        (r"\bhappen to ", ""),
        (r"\b(left|right)-hand\b", r"\1 hand"),
        (r"\b(?:different|individual|distinct|separate) (?=people|persons)|(?<=many )individual ", ""),
        (r"\s[-\u2013\u2014]\s(?=.*(?:,| or ))", ": "),
        (r"^(?:out of|of|among|between) (.+?),? (?:and|or) ([^,]+), (wh[^,]+?)[?.]*$", r"\3: \1 or \2?"),
        (r"^(?!.* (?:or|and) )((?:which|pick|select|choose)\b[^:]*: [^:]+, [^:]+), ([^,:]+)$", r"\1 or \2"),
    ]
]
_ORDINALS = ("first", "second", "third", "fourth", "fifth", "sixth", "seventh", "eighth", "ninth", "tenth")
_IMAGE_NOUNS = r"(?:picture|image|photo|photograph|pic|screenshot)"
_IMAGE_REFERENCE = re.compile(
    rf"\b(?:(?:the|my) (?P<ordinal>{'|'.join(_ORDINALS)}|last|latest|[1-9]\d?(?:st|nd|rd|th)) "
    rf"{_IMAGE_NOUNS}\b(?! (?:on|frame)\b)|{_IMAGE_NOUNS} #?(?P<number>[1-9]\d?)\b)",
    re.I,
)
# An ordinal whose noun is omitted: "in the first picture than in the second", "the first and the second photo".
_ELIDED_IMAGE_NOUN = re.compile(
    rf"\b(?P<ordinal>the (?:{'|'.join(_ORDINALS)}|last))(?: one)?(?=\W*$|,| (?:and|or|than|the|is|has|have)\b)", re.I
)
_BOTH_IMAGES = re.compile(rf"\bboth {_IMAGE_NOUNS}s\b", re.I)


@dataclass(frozen=True)
class ParsedQuestion:
    """The parts of a user's text.

    Attributes:
        context: The sentences before the question, such as a word problem's premises.
        questions: The questions, of which there is at least one.
        choices: The options that follow the question, lettered or after "Options:".
        choice_labels: The letter or number of each option, if they have any.
    """

    context: tuple[str, ...]
    questions: tuple[str, ...]
    choices: tuple[str, ...] = ()
    choice_labels: tuple[str, ...] = ()


class ItemList(NamedTuple):
    """A list in a sentence: "`head`, `middle_items`[0], ... `conjunction` `tail`". `head` has the first item."""

    head: str
    middle_items: tuple[str, ...]
    conjunction: str
    tail: str


def parse_question(text: str) -> ParsedQuestion:
    """Split `text` into its parts, and drop instructions about the answer's format."""
    stem, choices, labels = _extract_options(text.strip())
    sentences = [sentence for sentence in _SENTENCE_BOUNDARY.split(_LINE_NUMBER.sub("", stem)) if sentence]
    sentences = [sentence for sentence in sentences if not _is_instruction(sentence)] or sentences or [""]
    context: list[str] = []
    questions: list[str] = []
    has_question_mark = any(sentence.endswith("?") for sentence in sentences)
    for sentence in sentences:
        sentence = _INSTRUCTION_SUFFIX.sub("", sentence)
        # Beside a sentence that has a question mark, "Will has $5." is a statement.
        is_statement = has_question_mark and sentence.endswith(".") and not _COMMAND_START.match(sentence)
        is_question = sentence.endswith("?") or (is_question_start(sentence) and not is_statement)
        if not questions and not is_question:
            context.append(sentence)
        elif not questions:
            questions += _split_clauses(sentence)
        elif alternatives := _match_alternatives(questions[-1], sentence):
            questions[-1] = f"{questions[-1].rstrip('?')}, {alternatives}"
        elif is_question:
            questions += _split_clauses(sentence)
        else:
            questions[-1] += f" {sentence}"
    if not questions:
        questions.append(context.pop())
    return ParsedQuestion(tuple(context), tuple(questions), choices, labels)


def find_item_list(question: str) -> ItemList | None:
    """Return the comma-separated list of three or more items that ends `question`, if there is one."""
    stem, colon, remainder = question.rpartition(": ")
    segments = [stem, *remainder.split(", ")] if colon else remainder.split(", ")
    match = _LIST_TAIL.fullmatch(segments.pop())
    if not match or not segments:
        return None
    items = [match["penultimate"]] if match["penultimate"] else []
    while len(segments) > 1 and _is_list_item(segments[-1]):
        items.insert(0, segments.pop())
    if not all(map(_is_list_item, items)):
        return None
    # In "What color is it, red, green or blue?" the first segment is a whole question, and contains no item.
    follows_colon = colon and len(segments) == 1
    is_complete = follows_colon or _WH_WORD.search(segments[-1]) or _COMMAND_START.match(segments[-1])
    if items and match["conjunction"].lower() == "or" and is_complete:
        segments.append(items.pop(0))
    return ItemList(", ".join(segments), tuple(items), match["conjunction"], match["last"]) if items else None


def find_listed_options(question: str) -> tuple[str, ...]:
    """Return the options that follow a complete question, as in "Which is cheaper, the ferry or the train?"."""
    match = re.fullmatch(r"(?P<stem>[^,:]+)(?P<separator>[,:]) +(?P<options>.+ or [^,]+?)[?.]*", question)
    if not match:
        return ()
    ends_with_option = re.search(r"\ban? \w+$", match["stem"])  # "Which is shown a cat, a dog or a cow?"
    if match["separator"] == "," and (ends_with_option or not _WH_QUESTION_START.match(question)):
        return ()
    options = re.split(r",? or |, ", match["options"])
    return tuple(map(normalize_option, options)) if all(map(_is_list_item, options)) else ()


def simplify_wording(question: str) -> str:
    """Return `question` without filler phrases, and with a list of options in the form "stem: a, b or c"."""
    for pattern, replacement in _SIMPLIFICATIONS:
        question = pattern.sub(replacement, question)
    return question


def is_question_start(text: str) -> bool:
    """Return whether `text` starts like a question or a command."""
    return bool(_QUESTION_START.match(text))


def find_image_filters(question: str) -> list[str]:
    """Return the distinct images that `question` refers to, as Filter arguments: "image 2" for "the second photo"."""
    filters = ["image 1", "image 2"] if _BOTH_IMAGES.search(question) else []
    for match in _IMAGE_REFERENCE.finditer(question):
        ordinal = (match["ordinal"] or "").lower()
        if ordinal in ("last", "latest"):
            filters.append(LAST_IMAGE)
        elif ordinal in _ORDINALS:
            filters.append(f"image {_ORDINALS.index(ordinal) + 1}")
        else:
            filters.append(f"image {match['number'] or ordinal[:-2]}")
    return list(dict.fromkeys(filters))


def expand_image_references(question: str) -> str:
    """Return `question` with the omitted noun of "the second" restored, if it also refers to an image in full."""
    return _ELIDED_IMAGE_NOUN.sub(r"\g<ordinal> picture", question) if _IMAGE_REFERENCE.search(question) else question


def remove_image_reference(question: str) -> str:
    """Return `question` with "the picture" in place of a reference such as "the second picture"."""
    return _IMAGE_REFERENCE.sub("the picture", _BOTH_IMAGES.sub("the picture", question))


def normalize_option(option: str) -> str:
    """Return `option` without the words that only fit it into its sentence: "middle" for "in the middle"."""
    return re.sub(r"^(?:(?:on|in|at|to) the|made of|an?|the) ", "", option, flags=re.I)


def _extract_options(text: str) -> tuple[str, tuple[str, ...], tuple[str, ...]]:
    """Return `text` without its list of options, the options, and their labels."""
    for alphabet in _LABEL_ALPHABETS:
        for style in _LABEL_STYLES:
            markers = _find_label_markers(text, alphabet, style)
            if len(markers) > 1 and (result := _split_at_markers(text, markers)):
                return *result, tuple(alphabet[: len(markers)].upper())
    if header := _OPTIONS_HEADER.search(text):
        option_text, remainder = _split_trailing_sentences(text[header.end() :])
        separator = next((pattern for pattern in (r"\n", ";") if re.search(pattern, option_text)), r",(?!\d{3})| or ")
        options = [re.sub(r"^(?:[-*•]|or) ", "", option.strip(" \t;,")) for option in re.split(separator, option_text)]
        options = [option for option in options if option]
        if len(options) > 1:
            options[-1] = options[-1].removesuffix(".")
            return f"{text[: header.start()]}\n{remainder}".strip(), tuple(options), ()
    return text, (), ()


def _find_label_markers(text: str, alphabet: str, style: str) -> list[re.Match[str]]:
    """Return the matches of the consecutive labels of `alphabet`, written in `style`."""
    markers: list[re.Match[str]] = []
    for label in alphabet:
        pattern = re.compile(r"(?<![^\s?:,;])" + style.format(label))
        marker = pattern.search(text, markers[-1].end() if markers else 0)
        if not marker:
            break
        markers.append(marker)
    if len(markers) > 1:  # "Which has vitamin A. A. carrot B. rice" has a false first label
        markers[0] = list(markers[0].re.finditer(text, 0, markers[1].start()))[-1]
    return markers


def _split_at_markers(text: str, markers: Sequence[re.Match[str]]) -> tuple[str, tuple[str, ...]] | None:
    stem = _OPTIONS_HEADER.sub("\n", text[: markers[0].start()]).rstrip(" ")
    option_texts = [text[marker.end() : next_marker.start()] for marker, next_marker in pairwise(markers)]
    last_option, remainder = _split_trailing_sentences(text[markers[-1].end() :].strip())
    last_option, _, next_lines = last_option.partition("\n")
    options = tuple(
        _TRAILING_SEPARATOR.sub("", option.strip()).removesuffix(".") for option in [*option_texts, last_option]
    )
    is_numbered_question_list = all(option.strip().endswith("?") for option in option_texts)
    if not all(options) or is_numbered_question_list:
        return None
    is_separate = not stem or stem[-1] in "?:.,\n"
    if not is_separate and not _WH_QUESTION_START.match(stem):
        if option_texts[-1].rstrip().endswith(" or"):  # Is the bus (a) red or (b) blue?
            stem += f" {', '.join(options[:-1])} or {options[-1]}?"
        elif len(options) == 2:  # Is line (a) longer than line (b) here?
            return None
    return "\n".join([stem.rstrip(",: "), next_lines, remainder]).strip(), options


def _split_trailing_sentences(text: str) -> tuple[str, str]:
    """Split `text`, which starts with options, before the first instruction or question that follows them."""
    for boundary in re.finditer(r"(?<=[.?])\s+|\n|\s+(?=(?:Answer|Reply|Respond|Please)\b)", text):
        remainder = text[boundary.end() :]
        first_sentence = _SENTENCE_BOUNDARY.split(remainder, maxsplit=1)[0]
        if _is_instruction(first_sentence) or first_sentence.endswith("?"):
            return text[: boundary.start()], remainder
    return text, ""


def _is_instruction(sentence: str) -> bool:
    contains_question = re.search(rf"[:,] (?:{WH_WORDS}|{AUXILIARY_VERBS})\b", sentence, re.I)  # Answer this: is it...
    return bool(_INSTRUCTION.match(sentence)) and not contains_question


def _split_clauses(sentence: str) -> list[str]:
    *leading_clauses, last_clause = _CLAUSE_BOUNDARY.split(sentence)
    if not all(map(is_question_start, leading_clauses)):
        return [sentence]
    return [*(f"{clause}?" for clause in leading_clauses), last_clause]


def _match_alternatives(question: str, sentence: str) -> str | None:
    """Return the alternatives in `sentence` if it only lists answers to `question`, as "Red or blue?" does."""
    if _WH_QUESTION_START.match(question):
        sentence = re.sub(r"^(?:is it|are they|is he|is she) (?=.*\bor )", "", sentence, flags=re.I)
    if not re.search(r"\bor ", sentence, re.I) or is_question_start(sentence):
        return None
    return sentence[0].lower() + sentence[1:]


def _is_list_item(segment: str) -> bool:
    return len(segment.split()) <= _MAX_ITEM_WORDS and not _CLAUSE_START.match(segment)
