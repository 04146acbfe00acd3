"""From a user's text and conversation to a program that is safe to execute."""

import re
from collections.abc import Sequence
from dataclasses import dataclass, replace

from counterlens.agents.planner.base import Plan, Planner
from counterlens.agents.planner.composition import (
    Branch,
    apply_image_filter,
    get_head_step,
    invert_relation,
    plan_noun_phrase,
    plan_sentence,
)
from counterlens.agents.planner.coverage import are_word_variants
from counterlens.agents.planner.follow_ups import Resolution, Turn, has_reference, resolve_references
from counterlens.agents.planner.question_parser import (
    expand_image_references,
    find_image_filters,
    find_listed_options,
    parse_question,
    remove_image_reference,
    simplify_wording,
)
from counterlens.agents.planner.tokenization import split_words
from counterlens.programs.predicates import SHORT_ANSWERS
from counterlens.programs.schema import (
    MAX_STEPS,
    OPEN_ENDED,
    Program,
    append_step,
    extract_branch,
    get_arguments,
    replace_step,
)
from counterlens.programs.verbalizer import get_step_phrase

MIN_CONFIDENCE = 0.3
MAX_QUESTION_LENGTH = 4000  # characters; a longer text is not parsed
MAX_HISTORY_TURNS = 8
_INTRODUCTION = re.compile(
    r"(?:there(?: is| are|['’]s)|look at|consider|notice|i (?:can )?see) (?P<phrase>.+?)[.!]*", re.I
)


@dataclass(frozen=True)
class QuestionPlan:
    """The plan of a user's text.

    Attributes:
        program: The program of `question`, or of the first of `subquestions`.
        confidence: The planner's probability for it.
        question: The text without lettered options and answer-format instructions, and with its pronouns resolved
            unless it is open-ended.
        choices: The options, whether given, lettered or listed in words. Empty if there are none.
        choice_labels: The letters of `choices`, if they were lettered.
        subquestions: The separate questions, if the text has several.
        skip_reason: Why `program` must not be executed, or "" if it covers the question.
        image_filter: The one image that the question is about, as a Filter argument such as "image 2", or "".
    """

    program: Program
    confidence: float
    question: str
    choices: tuple[str, ...] = ()
    choice_labels: tuple[str, ...] = ()
    subquestions: tuple[str, ...] = ()
    skip_reason: str = ""
    image_filter: str = ""


def plan_question(
    planner: Planner, question: str, history: Sequence[tuple[str, str]] = (), choices: Sequence[str] = ()
) -> QuestionPlan:
    """Plan `question` as a user typed it.

    Args:
        planner: Predicts programs for single, self-contained questions.
        question: The text, which may hold options, instructions, pronouns or several questions.
        history: The earlier (question, answer) pairs about the same images, oldest first.
        choices: The allowed answers. They take precedence over options in the text.

    Example:
        >>> plan_question(planner, "Is he on the left?", [("What is the tall man holding?", "A bat.")]).question
        'Is the tall man on the left?'
    """
    if len(question) > MAX_QUESTION_LENGTH:
        reason = f"the question is longer than {MAX_QUESTION_LENGTH} characters"
        return QuestionPlan(OPEN_ENDED, 0.0, question, tuple(choices), skip_reason=reason)
    parsed = parse_question(question)
    first_question = parsed.questions[0]
    turns = _plan_history(planner, history) if has_reference(first_question) else []
    plan, turn = _plan_single_question(planner, first_question, parsed.context, turns)
    stem = " ".join([*parsed.context, plan.question, *parsed.questions[1:]])
    plan = replace(plan, question=question.strip() if split_words(stem) == split_words(question) else stem)
    if len(parsed.questions) > 1:
        subquestions = (" ".join([*parsed.context, first_question]), *parsed.questions[1:])
        plan = replace(plan, choices=(), subquestions=subquestions, skip_reason="the text has several questions")
    elif not plan.choices and (plan.program != OPEN_ENDED or plan.skip_reason):
        plan = replace(plan, choices=find_listed_options(turn.question))
    if choices and tuple(choices) != parsed.choices:
        return replace(plan, choices=tuple(choices))
    return replace(plan, choices=parsed.choices or plan.choices, choice_labels=parsed.choice_labels)


def plan_questions(planner: Planner, questions: Sequence[str]) -> list[QuestionPlan]:
    """Return `plan_question` of each of `questions`, without history. `planner` gets most of them in one batch."""
    prefetched_planner = _PrefetchedPlanner(planner, questions)
    return [plan_question(prefetched_planner, question) for question in questions]


class _PrefetchedPlanner:
    def __init__(self, planner: Planner, questions: Sequence[str]) -> None:
        self._planner = planner
        self._plans = dict(zip(questions, planner.plan_all(questions), strict=True))

    def plan(self, question: str) -> Plan:
        return self._plans.get(question) or self._planner.plan(question)

    def plan_all(self, questions: Sequence[str]) -> list[Plan]:
        return [self.plan(question) for question in questions]


def _plan_history(planner: Planner, history: Sequence[tuple[str, str]]) -> list[Turn]:
    turns: list[Turn] = []
    for question, answer in history[-MAX_HISTORY_TURNS:]:
        parsed = parse_question(question[:MAX_QUESTION_LENGTH])
        for subquestion in parsed.questions[-MAX_HISTORY_TURNS:]:
            _, turn = _plan_single_question(planner, subquestion, parsed.context, turns)
            turns.append(turn._replace(answer=answer))
    return turns


def _plan_single_question(
    planner: Planner, question: str, context: Sequence[str], turns: Sequence[Turn]
) -> tuple[QuestionPlan, Turn]:
    """Return the plan of `question`, and the turn that later questions can refer to."""
    text = expand_image_references(simplify_wording(question))
    image_filters = find_image_filters(text) or find_image_filters(" ".join(context))
    image_filter = image_filters[0] if len(image_filters) == 1 else ""
    if image_filter:
        text = remove_image_reference(text)
    resolution = Resolution(text, text)
    if has_reference(text):
        resolution = resolve_references(planner, text, [*turns, *_plan_introductions(planner, context)])
        image_filter = image_filter or resolution.image_filter
    plan, skip_reason = _plan_resolution(planner, resolution, context)
    skip_reason = resolution.error or skip_reason
    choices = () if skip_reason else _get_program_choices(plan.program, question)
    if not skip_reason and plan.confidence < MIN_CONFIDENCE:
        skip_reason = f"the planner's confidence, {plan.confidence:.2f}, is below {MIN_CONFIDENCE}"
    program = apply_image_filter(plan.program, image_filter)
    if len(program) > MAX_STEPS:
        program, skip_reason = OPEN_ENDED, f"the plan has more than {MAX_STEPS} steps"
    is_rewritten = resolution.question != text and program != OPEN_ENDED
    question_plan = QuestionPlan(
        program=program,
        confidence=plan.confidence,
        question=_add_image_reference(resolution.question, image_filter) if is_rewritten else question,
        choices=choices,
        skip_reason=skip_reason,
        image_filter=image_filter,
    )
    return question_plan, Turn(resolution.question, OPEN_ENDED if skip_reason else plan.program, image_filter, "")


def _plan_introductions(planner: Planner, context: Sequence[str]) -> list[Turn]:
    """Return a turn for the last sentence of `context` if it introduces an object, as "There is a red cube." does."""
    match = _INTRODUCTION.fullmatch(context[-1]) if context else None
    branch = plan_noun_phrase(planner, match["phrase"]) if match else None
    return [Turn(context[-1], append_step(branch, "Exist"), "", "yes")] if branch else []


def _plan_resolution(planner: Planner, resolution: Resolution, context: Sequence[str]) -> tuple[Plan, str]:
    """Plan the short question and insert the referents' steps, or plan the full question if they do not fit."""
    plan, error = plan_sentence(planner, resolution.short_question, context)
    if resolution.short_question == resolution.question:
        return plan, error
    program = None if error else plan.program
    for referent in resolution.referents:
        program = program and _insert_referent(program, referent)
    if program:
        return Plan(program, plan.confidence), ""
    return plan_sentence(planner, resolution.question, context)


def _insert_referent(program: Program, referent: Branch) -> Program | None:
    """Return `program` with the steps of `referent` where it names the same noun, or None if that is impossible."""
    noun = get_head_step(referent).args[0]
    for index, step in enumerate(program):
        if step.function == "Find" and are_word_variants(step.args[0], noun):
            return replace_step(program, index, referent)
    last_step = program[-1]
    if len(program) == 2 and "role" in last_step.signature.args and are_word_variants(last_step.args[0], noun):
        return invert_relation(program, referent)
    return None


def _add_image_reference(question: str, image_filter: str) -> str:
    if not image_filter:
        return question
    reference = image_filter if image_filter.startswith("image") else f"the {image_filter}"
    if "the picture" in question:
        return question.replace("the picture", reference)
    return f"In {reference}, {question[0].lower()}{question[1:]}"


def _get_program_choices(program: Program, question: str) -> tuple[str, ...]:
    """Return the possible results of a final Choose, with the capitalization that they have in `question`."""
    last_step = program[-1]
    if last_step.function != "Choose":
        return ()
    if "comparative" in last_step.signature.args:
        branches = [extract_branch(program, index) for index in last_step.inputs]
        options = [get_head_step(branch).args[0] for branch in branches]
        if options[0] == options[1]:
            options = [get_step_phrase(program, index) for index in last_step.inputs]
    else:
        options = [SHORT_ANSWERS.get(option, option) for option in get_arguments([last_step], "value", "relation")]
    matches = (re.search(rf"\b{re.escape(option)}\b", question, re.I) for option in options)
    return tuple(
        match[0] if match and match.start() else option for match, option in zip(matches, options, strict=True)
    )
