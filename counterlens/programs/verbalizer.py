"""Puts a program's steps and their values into plain words."""

from collections.abc import Sequence
from typing import Any

from counterlens.programs.inflection import get_article, is_plural, pluralize, singularize
from counterlens.programs.ontology import ATTRIBUTES, canonicalize_word, get_attribute_type, is_known_word
from counterlens.programs.predicates import SHORT_ANSWERS, SIDES
from counterlens.programs.schema import ANY_OBJECT_NAME, SCENE, Step, parse_image_filter

_PRONOUNS = {"he": "man", "she": "woman", "they": "people", "it": ANY_OBJECT_NAME, "this": ANY_OBJECT_NAME}
_COMPARISON_WORDS = {
    "more": "more than",
    "fewer": "less than",
    "equal": "equal to",
    "at least": "at least",
    "at most": "at most",
}
_ARITHMETIC_RESULTS = {
    "Add": "sum",
    "Subtract": "difference",
    "Multiply": "product",
    "Divide": "quotient",
    "Difference": "difference",
}


def resolve_pronoun(name: str) -> str:
    """Return the noun that `name` stands for if it is a pronoun, and otherwise `name`."""
    return _PRONOUNS.get(name, name)


def get_step_noun(program: Sequence[Step], index: int) -> str:
    """Return the head noun of the objects that step `index` selects."""
    step = program[index]
    if step.function == "Filter":
        return get_step_noun(program, step.inputs[0])
    return resolve_pronoun(step.args[0])


def get_step_phrase(program: Sequence[Step], index: int, noun: str | None = None) -> str:
    """Return the objects of step `index` without an article, as in "red car to the left of the man".

    `noun` replaces the head noun, for example by its plural.
    """
    step = program[index]
    noun = noun or get_step_noun(program, index)
    if step.function == "Find":
        return noun
    if step.function == "Relate":
        _, relation, role = step.args
        anchor = get_step_phrase(program, step.inputs[0])
        if role == "subject":
            return f"{noun} {relation} the {anchor}"
        return f"{noun} that the {anchor} {get_copula(get_step_noun(program, step.inputs[0]))} {relation}"
    phrase = get_step_phrase(program, step.inputs[0], noun)
    value = step.args[0]
    if value in SIDES or value == "middle" or parse_image_filter(value) is not None:
        return f"{phrase} {format_predicate(value)}"
    if value.startswith("not "):
        return f"{phrase} that {get_copula(noun)} not {format_predicate(value.removeprefix('not '))}"
    return f"{value} {phrase}"


def get_copula(noun: str) -> str:
    """Return "is" or "are" for `noun`."""
    return "are" if is_plural(noun) else "is"


def add_indefinite_article(phrase: str, noun: str) -> str:
    """Return `phrase`, whose head is `noun`, with "a" or "an" if it takes one."""
    return get_article(noun, phrase) + phrase


def format_predicate(value: str) -> str:
    """Return `value` as what follows "the object is": "red", "a sofa" or "on the left"."""
    if value in ("left", "right"):
        return f"on the {value}"
    if value in SIDES or value == "middle":
        return f"in the {value}" if value == "middle" else f"at the {value}"
    if parse_image_filter(value) is not None:
        return f"in the {value}" if value.startswith("last") else f"in {value}"
    return add_indefinite_article(value, value) if is_object_noun(value) else value


def is_object_noun(value: str) -> bool:
    """Return whether `value` names a class of objects, and not an attribute or an action such as "holding a cup"."""
    has_article = bool({"a", "an", "the"} & set(value.split()))
    return is_known_word(value) and not get_attribute_type(value) and not has_article


def format_value(value: Any) -> str:
    """Return a result's `value` as a short answer: "Yes", "3" or "Red"."""
    if isinstance(value, bool):
        return "Yes" if value else "No"
    text = str(value)
    return text[:1].upper() + text[1:]


def state_absence(noun: str) -> str:
    """Return the sentence that says that there is no `noun`."""
    return f"There {get_copula(noun)} no {noun} in the image."


def state_step_value(program: Sequence[Step], index: int, value: Any) -> str:
    """Return a sentence that says that step `index` of `program` has `value`."""
    step = program[index]
    sentence = _state_about_objects(program, step, value) or _state_about_values(step, value)
    return f"{sentence[0].upper()}{sentence[1:]}."


def _state_about_objects(program: Sequence[Step], step: Step, value: Any) -> str:
    """Return the sentence for a step that reads sets of objects, or "" for any other step."""
    if step.function not in ("Exist", "Count", "Query", "Verify", "Choose", "Same", "Different"):
        return ""
    noun = get_step_noun(program, step.inputs[0])
    phrase = get_step_phrase(program, step.inputs[0])
    copula = get_copula(noun)
    subject = "the image" if noun == SCENE else f"the {phrase}"
    negation = "not " if value is False else ""
    match step.function, step.args:
        case "Exist", _:
            return f"there {copula} {add_indefinite_article(phrase, noun) if value else f'no {phrase}'}"
        case "Count", _:
            counted_noun = singularize(noun) if value == 1 else pluralize(noun)
            counted = get_step_phrase(program, step.inputs[0], counted_noun)
            return f"there {'is' if value == 1 else 'are'} {value} {counted}"
        case (("Same" | "Different"), (attribute,)):
            subjects = " and ".join(f"the {get_step_phrase(program, index)}" for index in step.inputs)
            is_same = value == (step.function == "Same")
            return f"{subjects} {'have' if is_same else 'do not have'} the same {attribute}"
        case "Choose", (comparative,) if len(step.inputs) == 2:
            return f"the {value} {get_copula(str(value))} {comparative}"
        case "Verify", (predicate,):
            return f"{subject} {copula} {negation}{format_predicate(predicate)}".replace(" not not ", " ")
        case "Verify", (name, relation, role):
            return _state_relation(subject, noun, name, negation + relation, role)
        case "Choose", (name, first, second, ("subject" | "object") as role):
            relation = next((option for option in (first, second) if SHORT_ANSWERS.get(option) == value), value)
            return _state_relation(subject, noun, name, relation, role)
        case "Query", (attribute,):
            return _state_attribute(subject, noun, canonicalize_word(attribute), str(value))
    return f"{subject} {copula} {format_predicate(str(value))}"


def _state_relation(referent: str, referent_noun: str, name: str, relation: str, role: str) -> str:
    if role == "subject":
        return f"the {name} {get_copula(name)} {relation} {referent}"
    return f"{referent} {get_copula(referent_noun)} {relation} the {name}"


def _state_attribute(subject: str, noun: str, attribute: str, value: str) -> str:
    copula = get_copula(noun)
    if attribute in ("name", "type") and noun != SCENE:
        has_article = value.startswith(("a ", "an ", "the "))
        return f"{subject} {copula} {value if has_article else add_indefinite_article(value, value)}"
    if attribute in ("hposition", "vposition"):
        return f"{subject} {copula} {format_predicate(value)}"
    if noun == SCENE:
        return f"the {attribute if attribute in ATTRIBUTES else 'answer'} is {value}"
    if attribute == "color" or (
        attribute not in ("material", "place", "room") and get_attribute_type(value) == attribute
    ):
        return f"{subject} {copula} {value}"
    return f"the {attribute} of {subject} is {value}"


def _state_about_values(step: Step, value: Any) -> str:
    match step.function:
        case "And":
            return "both hold" if value else "they do not both hold"
        case "Or":
            return "at least one holds" if value else "neither holds"
        case "Compare":
            return f"the first number is {'' if value else 'not '}{_COMPARISON_WORDS[step.args[0]]} the second"
        case "Common":
            return f"they have the same {value}"
    return f"the {_ARITHMETIC_RESULTS.get(step.function, 'result')} is {value}"
