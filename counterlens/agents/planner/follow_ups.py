"""Resolves the pronouns and ellipses of a follow-up question against the earlier turns of its conversation."""

import re
from collections.abc import Iterator, Sequence
from typing import NamedTuple

from counterlens.agents.planner.base import Planner
from counterlens.agents.planner.composition import (
    DEFINITE_DETERMINERS,
    DETERMINERS,
    Branch,
    get_head_step,
)
from counterlens.agents.planner.coverage import are_word_variants, find_word, is_function_word
from counterlens.agents.planner.question_parser import AUXILIARY_VERBS, WH_WORDS, is_question_start, normalize_option
from counterlens.agents.planner.tokenization import MAX_WORDS, Words, split_words
from counterlens.programs.inflection import is_plural, pluralize, singularize
from counterlens.programs.ontology import (
    ATTRIBUTES,
    get_attribute_type,
    get_category,
    get_hypernym_path,
    get_value_type,
    is_kind_of,
    is_known_word,
)
from counterlens.programs.schema import (
    ANY_OBJECT_NAME,
    OPEN_ENDED,
    SCENE,
    Program,
    ValueType,
    append_step,
    extract_branch,
    get_arguments,
    get_entity_names,
    start_program,
)
from counterlens.programs.verbalizer import get_step_phrase

_PRONOUN = re.compile(r"\b(?:he|him|his|she|her|its?|they|them|their)\b(?P<contraction>['’](?:s|re)\b)?", re.I)
_SUBSTITUTE_NOUN = re.compile(
    r"\b(?P<modifier>(?:the|an?|any|many) (?!other)[\w-]+|which|the(?= ones? \w)) (?P<noun>ones?)\b", re.I
)
_ELLIPSIS = re.compile(r"(?:(?:ok(?:ay)?,? |and |so )?(?:what|how) about|and) (?P<phrase>.+?)[?.]*", re.I)
_MAIN_VERB = re.compile(rf"(?<!that)(?<!which)(?<!who) (?:{AUXILIARY_VERBS}) ", re.I)
_OBJECT_QUESTION = re.compile(rf"(?:and )?(?:{WH_WORDS}|is|does|describe|tell me)\b", re.I)
_SUBJECT_PRONOUNS = {"him": "he", "his": "he", "her": "she", "its": "it", "them": "they", "their": "they"}
_GENDERED_NOUNS = {
    "he": ("he", "man", "boy", "father", "groom", "policeman"),
    "she": ("she", "woman", "girl", "mother", "bride"),
}
_SCENE_ATTRIBUTES = ("weather", "location", "place", "room")
_MAX_NAME_WORDS = 3  # a longer answer is a sentence
_MAX_SENTENCE_WORDS = 15  # a longer answer has no single topic


class Turn(NamedTuple):
    """An earlier `question` with its references resolved, its `program`, `image_filter` and `answer`."""

    question: str
    program: Program
    image_filter: str
    answer: str


class Resolution(NamedTuple):
    """A question whose references are resolved.

    Attributes:
        question: The question with each reference replaced by a full description.
        short_question: The same with only the head nouns, which is easier to plan.
        referents: The steps that select what each reference refers to.
        image_filter: The image that the referenced turn was about, or "".
        error: Why a reference could not be resolved, or "".
    """

    question: str
    short_question: str
    referents: tuple[Branch, ...] = ()
    image_filter: str = ""
    error: str = ""


def has_reference(question: str) -> bool:
    """Return whether `question` has a pronoun or an ellipsis, and so may depend on earlier turns."""
    return bool(_PRONOUN.search(question) or _SUBSTITUTE_NOUN.search(question) or match_ellipsis(question))


def match_ellipsis(question: str) -> str | None:
    """Return "the dog" if `question` is "What about the dog?" or "And the dog?", and None if it is complete."""
    match = _ELLIPSIS.fullmatch(question)
    if not match or is_question_start(match["phrase"]) or _MAIN_VERB.search(match["phrase"]):
        return None
    return match["phrase"]


def resolve_references(planner: Planner, question: str, turns: Sequence[Turn]) -> Resolution:
    """Replace the references in `question` with what they refer to in `turns`, which are oldest first."""
    if not turns or len(split_words(question)) > MAX_WORDS:
        return Resolution(question, question)
    image_filter = ""
    if subject := _get_subject_name(turns[-1]):
        question = _SUBSTITUTE_NOUN.sub(lambda match: _replace_substitute_noun(match, subject), question)
    if phrase := match_ellipsis(question):
        expanded_question = _expand_ellipsis(phrase, turns[-1])
        if not expanded_question:
            return Resolution(question, question, error=f'the plan cannot tell what is asked about "{phrase}"')
        question = expanded_question
        image_filter = turns[-1].image_filter
    full_question = short_question = question
    referents = []
    for match in reversed(list(_PRONOUN.finditer(question))):  # from the end, so that earlier offsets stay valid
        if _has_local_antecedent(match) or _is_expletive(planner, match, turns[-1]):
            continue
        pronoun = _SUBJECT_PRONOUNS.get(_get_pronoun(match), _get_pronoun(match))
        turn = next((turn for turn in reversed(turns) if _mentions_antecedent(turn, pronoun)), None)
        if not turn:
            continue
        referent = _find_referent(turn, pronoun)
        if not referent:
            return Resolution(question, question, error=f'the plan cannot tell what "{_get_pronoun(match)}" refers to')
        referents.append(referent)
        image_filter = turn.image_filter
        full_question = _replace_pronoun(full_question, match, _describe_branch(referent, pronoun))
        head_branch = start_program(_get_noun(referent))
        short_question = _replace_pronoun(short_question, match, _describe_branch(head_branch, pronoun))
    return Resolution(full_question, short_question, tuple(dict.fromkeys(referents)), image_filter)


def _get_pronoun(match: re.Match[str]) -> str:
    return match[0].removesuffix(match["contraction"] or "").lower()


def _is_possessive(match: re.Match[str]) -> bool:
    pronoun = _get_pronoun(match)
    next_words = split_words(match.string[match.end() :])
    if pronoun == "her":
        return bool(next_words) and (not is_function_word(next_words[0]) or next_words[0] in ATTRIBUTES)
    return pronoun in ("his", "its", "their")


def _has_local_antecedent(match: re.Match[str]) -> bool:
    """Return whether the pronoun refers to an earlier noun of its own question: "the dog with a ball in its mouth"."""
    previous_words = split_words(match.string[: match.start()])
    if not _is_possessive(match):
        return previous_words[-1:] in (("in",), ("on",)) and not {"with", "has", "have"}.isdisjoint(previous_words)
    return _contains_antecedent(previous_words, _SUBJECT_PRONOUNS[_get_pronoun(match)])


def _is_expletive(planner: Planner, match: re.Match[str], last_turn: Turn) -> bool:
    """Return whether the pronoun is an "it" without an earlier referent: "Is it raining?", "What animal is it?"."""
    if _get_pronoun(match) != "it":
        return False
    if re.match(r" an? ", match.string[match.end() :]) and _is_denial(last_turn.answer):
        return True
    program = planner.plan(match.string).program
    if program == OPEN_ENDED:  # in a request such as "Make it shorter", it refers to the previous answer
        return not _OBJECT_QUESTION.match(match.string)
    if program[0].args == (SCENE,):
        attributes = map(get_attribute_type, get_arguments(program, "value"))
        return all(attribute is None or attribute in _SCENE_ATTRIBUTES for attribute in attributes)
    return len(program) == 2 and program[-1].args == ("name",) and get_entity_names(program) not in ([], ["it"])


def _is_denial(answer: str) -> bool:
    return bool(re.match(r"\W*(?:no|false|there (?:is|are) no)\b", answer, re.I))


def _is_compatible(pronoun: str, noun: str) -> bool:
    """Return whether the subject `pronoun` can refer to `noun`."""
    is_person = is_kind_of(noun, "person") or noun in ("he", "she")
    if pronoun == "they":
        return True
    if pronoun == "it":
        return not is_person
    opposite_nouns = _GENDERED_NOUNS["she" if pronoun == "he" else "he"]
    return (is_person or is_kind_of(noun, "animal")) and not any(is_kind_of(noun, other) for other in opposite_nouns)


def _mentions_antecedent(turn: Turn, pronoun: str) -> bool:
    """Return whether `turn` names an object that `pronoun` can refer to, even if it has no program that selects it."""
    return bool(_find_referent(turn, pronoun)) or _contains_antecedent(split_words(turn.question), pronoun)


def _contains_antecedent(words: Words, pronoun: str) -> bool:
    return any(get_category(word) and _is_compatible(pronoun, word) for word in words)


def _find_referent(turn: Turn, pronoun: str) -> Branch | None:
    """Return the steps that select the most salient objects of `turn` that `pronoun` can refer to."""
    branches = [branch for branch in _list_referents(turn) if _is_compatible(pronoun, _get_noun(branch))]
    if pronoun in _GENDERED_NOUNS:
        branches.sort(key=lambda branch: is_kind_of(_get_noun(branch), "animal"))
    elif pronoun == "they" and turn.program[-1].function != "Count":
        branches.sort(key=lambda branch: not is_plural(_get_noun(branch)))
    return branches[0] if branches else None


def _list_referents(turn: Turn) -> list[Branch]:
    """Return the branches that select each object which `turn` mentions, the most salient first."""
    program = turn.program
    last_step = program[-1]
    answer_noun = _extract_answer_noun(turn)
    if program == OPEN_ENDED:
        return [start_program(answer_noun)] if answer_noun else []
    branches = list(_iterate_branches(program))
    if branches and answer_noun and (last_step.args == ("name",) or answer_noun in last_step.args):
        branches[0] = _rename_head(branches[0], answer_noun)
    elif last_step.function == "Verify" and "role" in last_step.signature.args:
        name, _, role = last_step.args
        related_branch = append_step(branches[0], "Relate", *last_step.args)
        is_subject = role == "subject"
        branches.insert(0 if is_subject else 1, start_program(name) if _is_denial(turn.answer) else related_branch)
    elif "role" in last_step.signature.args:
        branches.insert(0 if last_step.args[-1] == "subject" else 1, start_program(last_step.args[0]))
    return [branch for branch in branches if branch != start_program(ANY_OBJECT_NAME) and _get_noun(branch) != SCENE]


def _iterate_branches(program: Program) -> Iterator[Branch]:
    """Yield each set of objects that `program` names, with all its filters, starting with the last."""
    filtered_indices = {step.inputs[0] for step in program if step.function == "Filter"}
    for index in reversed(range(len(program))):
        if program[index].signature.output is ValueType.OBJECTS and index not in filtered_indices:
            yield extract_branch(program, index)


def _get_noun(branch: Branch) -> str:
    return get_head_step(branch).args[0]


def _rename_head(branch: Branch, noun: str) -> Branch:
    head_step = get_head_step(branch)
    renamed_step = head_step.model_copy(update={"args": (noun, *head_step.args[1:])})
    return tuple(renamed_step if step is head_step else step for step in branch)


def _extract_answer_noun(turn: Turn) -> str | None:
    """Return the object that the answer of `turn` names: "bat" for "A bat." or "He is holding a bat."."""
    words = split_words(normalize_option(turn.answer.strip()))
    if not words or len(words) > _MAX_SENTENCE_WORDS or _is_denial(turn.answer):
        return None
    question_words = split_words(turn.question)
    for start, word in enumerate(words):
        for noun in (" ".join(words[start : start + 2]), word):
            is_compound = " " in noun and get_hypernym_path(noun)[1:2] != (noun.split()[-1],)
            is_new = not find_word(question_words, noun) or noun in turn.program[-1].args
            if get_category(noun) and is_new and (is_compound or " " not in noun):
                return noun
    is_name = len(words) <= _MAX_NAME_WORDS and turn.program[-1].args == ("name",) and all(map(str.isalpha, words))
    return " ".join(words) if is_name else None


def _describe_branch(branch: Branch, pronoun: str) -> str:
    if pronoun == "they":
        branch = _rename_head(branch, pluralize(_get_noun(branch)))
    return f"the {get_step_phrase(branch, len(branch) - 1)}"


def _replace_pronoun(question: str, match: re.Match[str], description: str) -> str:
    before, after = question[: match.start()], question[match.end() :]
    if not before:
        description = description.capitalize()
    if match["contraction"]:
        return f"{before}{description} {'are' if _get_pronoun(match) == 'they' else 'is'}{after}"
    if not _is_possessive(match):
        return before + description + after
    if final_noun := re.fullmatch(r" (?P<noun>[\w-]+)(?P<punctuation>\W*)", after):
        return f"{before}the {final_noun['noun']} of {description}{final_noun['punctuation']}"
    return f"{before}{description}'s{after}"


def _get_subject_name(turn: Turn) -> str | None:
    referents = _list_referents(turn)
    return _get_noun(referents[0]) if referents else None


def _replace_substitute_noun(match: re.Match[str], noun: str) -> str:
    """Replace "one" in "the red one" with `noun`, unless the question lists what it selects from."""
    if match["modifier"].lower() == "which" and " or " in match.string:
        return match[0]
    return f"{match['modifier']} {pluralize(noun) if match['noun'].lower() == 'ones' else singularize(noun)}"


def _expand_ellipsis(phrase: str, turn: Turn) -> str | None:
    """Return the question of `turn`, asked about `phrase`, or None if no part of it corresponds to `phrase`."""
    phrase_words = split_words(phrase)
    if phrase_words and phrase_words[-1].replace("colour", "color") in ATTRIBUTES and len(phrase_words) <= 2:
        owner = phrase_words[0] if _PRONOUN.fullmatch(phrase_words[0]) else "its"
        return f"What is {owner} {phrase_words[-1]}?"
    content_words = [word for word in phrase_words if not is_function_word(word)]
    if not content_words:  # "What about the second picture?", whose reference the caller has removed
        return turn.question if "picture" in phrase_words else None
    words = split_words(turn.question)
    value_type = get_value_type(content_words[0]) if len(content_words) == 1 else None
    value_indices = [index for index, word in enumerate(words) if value_type and get_value_type(word) == value_type]
    if value_indices:
        return _format_question((*words[: value_indices[-1]], *content_words, *words[value_indices[-1] + 1 :]))
    span = _find_replaced_span(words, turn.program, content_words)
    if not span:
        return None
    if words[span.start] not in DETERMINERS and phrase_words[0] in DETERMINERS:  # "How many cats?" "And the dogs?"
        phrase_words = phrase_words[1:]
    if (
        span.start and phrase_words[:1] == words[span.start - 1 : span.start]
    ):  # "What is on the bed?" "And on the desk?"
        phrase_words = phrase_words[1:]
    return _format_question((*words[: span.start], *phrase_words, *words[span.stop :]))


def _find_replaced_span(words: Words, program: Program, new_words: Sequence[str]) -> slice | None:
    """Return the noun phrase of `words` that `new_words` replace: one of the same category, or else the subject."""
    candidates = [
        (_get_noun(branch), get_arguments(branch, "name", "value", "relation")) for branch in _iterate_branches(program)
    ]
    candidates += [(argument, [argument]) for argument in get_arguments(program[-1:], "name")]
    candidates += [(label, [label]) for label in get_arguments(program, "label")]
    candidates = [(noun, arguments) for noun, arguments in candidates if find_word(words, noun)]
    if not candidates:
        return None
    categories = {get_category(word) for word in new_words if is_known_word(word)} - {None}
    noun, arguments = next(
        (candidate for candidate in candidates if get_category(candidate[0]) in categories), candidates[0]
    )
    argument_words = split_words(" ".join(arguments))

    def is_argument(word: str) -> bool:
        return any(are_word_variants(word, argument_word) for argument_word in argument_words)

    start = end = find_word(words, noun)[0]
    while (
        start > 0
        and words[start] not in DETERMINERS
        and (is_argument(words[start - 1]) or words[start - 1] in (*DETERMINERS, "'s"))
    ):
        start -= 1
    if words[start] in DEFINITE_DETERMINERS:  # its postmodifiers identify the old object, so they are replaced too
        for index in range(end + 1, len(words)):
            if is_function_word(words[index]):
                continue
            if not is_argument(words[index]):
                break
            end = index
    return slice(start, end + 1)


def _format_question(words: Words) -> str:
    return re.sub(r" (?='s\b|[,.:%])", "", " ".join(words)).capitalize() + "?"
