"""Builds programs that one call of a planner cannot predict, by combining the plans of simpler questions."""

from collections.abc import Iterator, Sequence

from counterlens.agents.planner.base import Plan, Planner
from counterlens.agents.planner.coverage import find_context_error, find_coverage_error, find_dropped_words, find_word
from counterlens.agents.planner.question_parser import ItemList, find_item_list, find_listed_options, normalize_option
from counterlens.agents.planner.tokenization import MAX_WORDS, Words, split_words
from counterlens.programs.ontology import get_category
from counterlens.programs.schema import (
    MAX_STEPS,
    OPEN_ENDED,
    ROLES,
    Program,
    Step,
    append_step,
    escape_choice_values,
    extract_branch,
    get_arguments,
    get_function_names,
    join_branches,
    replace_step,
)

Branch = tuple[Step, ...]  # steps whose last one returns objects

DEFINITE_DETERMINERS = ("the", "this", "that", "these", "those", "his", "her", "their", "its", "my")
DETERMINERS = (*DEFINITE_DETERMINERS, "a", "an", "any", "some")
_IDENTIFICATION_STEM = "Which of these is in the picture"
_MIN_CONTEXT_CONFIDENCE = 0.5
_ASSOCIATIVE_FUNCTIONS = ("Or", "And", "Add")


def plan_sentence(planner: Planner, question: str, context: Sequence[str] = ()) -> tuple[Plan, str]:
    """Return the plan of `question`, and its coverage error or "".

    Args:
        planner: Predicts the programs that are combined.
        question: One question, without lettered options or instructions.
        context: The sentences before it. Only a program that reads or computes numbers uses them.
    """
    plan, error = _plan_without_context(planner, question)
    if not context:
        return plan, error
    context_plan = planner.plan(_prepend_context(question, context))
    # The context's words distract from the question's own, so it is used only if it changes the functions.
    has_same_functions = get_function_names(context_plan.program) == get_function_names(plan.program)
    is_less_reliable = context_plan.confidence < min(plan.confidence, _MIN_CONTEXT_CONFIDENCE)
    if _reads_text(plan.program) and not error and (has_same_functions or is_less_reliable):
        return plan, ""
    if _reads_text(context_plan.program) or "Number" in get_function_names(context_plan.program):
        return context_plan, find_coverage_error(context_plan.program, question)
    return plan, error or find_context_error(plan.program, context)


def _reads_text(program: Program) -> bool:
    return bool(get_arguments(program, "label"))


def _plan_without_context(planner: Planner, question: str) -> tuple[Plan, str]:
    for item_list in _iterate_item_lists(question):
        list_plan = _plan_item_list(planner, item_list)
        if list_plan and not find_coverage_error(list_plan.program, question):
            return list_plan, ""
    plan = planner.plan(question)
    error = find_coverage_error(plan.program, question)
    if error and "role" in plan.program[-1].signature.args:
        return _restore_related_entity(planner, plan, question) or (plan, error)
    return plan, error


def plan_noun_phrase(planner: Planner, phrase: str) -> Branch | None:
    """Return the steps that select the objects which `phrase` refers to, or None if `planner` cannot cover it."""
    first_word, _, remainder = phrase.partition(" ")
    question = f"What color is the {remainder if first_word.lower() in DETERMINERS else phrase}?"
    program = planner.plan(question).program
    is_valid = program[-1].args == ("color",) and not find_coverage_error(program, question)
    return program[:-1] if is_valid else None


def get_head_step(branch: Sequence[Step]) -> Step:
    """Return the Find or Relate step that names the objects which `branch` returns."""
    return next(step for step in reversed(branch) if step.function != "Filter")


def apply_image_filter(program: Program, image_filter: str) -> Program:
    """Return `program` with Filter(`image_filter`) after each Find."""
    if program == OPEN_ENDED or not image_filter:
        return program
    for index in reversed(range(len(program))):
        if program[index].function == "Find":
            program = replace_step(program, index, append_step(program[index : index + 1], "Filter", image_filter))
    return program


def invert_relation(program: Program, branch: Branch) -> Program:
    """Return the equivalent of `program`, a Find and a relational step, in which `branch` selects the named entity."""
    find_step, last_step = program
    _, *relations, role = last_step.args
    opposite_role = ROLES[1 - ROLES.index(role)]
    return append_step(branch, last_step.function, find_step.args[0], *relations, opposite_role)


def _prepend_context(question: str, context: Sequence[str]) -> str:
    """Return `question` after as many of the last sentences of `context` as the planner's input can hold."""
    text = question
    for sentence in reversed(context):
        if len(split_words(f"{sentence} {text}")) > MAX_WORDS:
            break
        text = f"{sentence} {text}"
    return text


def _iterate_item_lists(question: str) -> Iterator[ItemList]:
    """Yield the list that ends `question`. If it lists objects, also yield it after `_IDENTIFICATION_STEM`."""
    if item_list := find_item_list(question):
        yield item_list
    options = find_listed_options(question)
    if len(options) > 2 and any(map(get_category, options)):
        yield ItemList(f"{_IDENTIFICATION_STEM}: a {options[0]}", options[1:-1], "or", f"a {options[-1]}?")


def _plan_item_list(planner: Planner, item_list: ItemList) -> Plan | None:
    """Plan the question with only the first and last items, and add the others to the program."""
    prefix = f"{item_list.head} {item_list.conjunction}"
    plan = planner.plan(f"{prefix} {item_list.tail}")
    program = plan.program
    last_step = program[-1]
    if last_step.function == "Choose" and set(last_step.signature.args) == {"value"}:
        middle_values = [" ".join(split_words(normalize_option(item))) for item in item_list.middle_items]
        if not all(middle_values):
            return None
        values = escape_choice_values([*last_step.args[:-1], *middle_values, last_step.args[-1]])
        return Plan(append_step(program[:-1], "Choose", *values), plan.confidence)
    if last_step.function not in _ASSOCIATIVE_FUNCTIONS:
        return None
    for item in item_list.middle_items:
        item_program = planner.plan(f"{prefix} {item}").program
        if item_program[-1].function != last_step.function:
            return None
        program = join_branches(program, extract_branch(item_program, item_program[-1].inputs[1]), last_step.function)
        if len(program) > MAX_STEPS:
            return None
    return Plan(program, plan.confidence)


def _restore_related_entity(planner: Planner, plan: Plan, question: str) -> tuple[Plan, str] | None:
    """Add the modifiers of the entity that a relational Verify or Choose only names: "red" in "wearing a red shirt"."""
    *input_steps, last_step = plan.program
    name, *relations, role = last_step.args
    words = split_words(question)
    span = _find_modified_span(words, name, role, find_dropped_words(plan.program, question))
    if not span:
        return None
    phrase = words[span]
    is_definite = phrase[0] in DEFINITE_DETERMINERS
    branch = plan_noun_phrase(planner, " ".join(phrase))
    program = plan.program
    if branch and is_definite and len(input_steps) == 1:
        program = invert_relation(program, branch)
    elif branch and last_step.function == "Verify" and get_head_step(branch) == branch[0]:
        program = append_step(input_steps, "Relate", branch[0].args[0], *relations, role)
        for step in branch[1:]:
            program = append_step(program, "Filter", *step.args)
        program = append_step(program, "Exist")
    elif is_definite:
        # Both entities have modifiers, which the functions cannot express. As in GQA, a definite one is presupposed.
        question = " ".join([*words[: span.start], "the", name, *words[span.stop :]])
    error = find_coverage_error(program, question)
    return None if error else (Plan(program, plan.confidence), "")


def _find_modified_span(words: Words, name: str, role: str, dropped_words: Sequence[str]) -> slice | None:
    """Return the noun phrase of `name`, from its determiner to the last of `dropped_words` that follows it."""
    indices = find_word(words, name)
    if not indices or not dropped_words:
        return None
    noun_index = indices[0] if role == "subject" else indices[-1]
    start = noun_index - name.count(" ")
    while start > 0 and (words[start - 1] in dropped_words or words[start - 1] in ("and", "'s")):
        start -= 1
    if start > 0 and words[start - 1] in DETERMINERS:
        start -= 1
    end = max([noun_index, *(words.index(word) for word in dropped_words if word in words)])
    return slice(max(start, 0), end + 1)
