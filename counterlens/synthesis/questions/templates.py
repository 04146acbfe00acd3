"""Generate a natural-language question from a program, with the templates in templates.toml."""

import random
import re
from dataclasses import dataclass, replace

from counterlens.programs.inflection import get_article, is_plural, pluralize
from counterlens.programs.ontology import get_attribute_type, get_category, is_kind_of
from counterlens.programs.predicates import POSITIONS, SIDES
from counterlens.programs.schema import ANY_OBJECT_NAME, SCENE, Program, Step
from counterlens.runtime.files import read_package_toml

_TEMPLATES = read_package_toml(__package__, "templates.toml")
_ALTERNATION_PATTERN = re.compile(r"\(([^()]*)\)")
_SLOT_SUFFIXES = ("", "2")  # For the first and the second operand of a step.

Slots = dict[str, str]
TemplateSelection = tuple[list[str], Slots]  # Template keys, most specific first, and the values of their slots.


def generate_question(program: Program, rng: random.Random) -> str:
    """Return an English question for `program`. `rng` selects among the equivalent wordings."""
    generator = _QuestionGenerator(program, rng)
    template_keys, slots = generator.select_templates()
    slots["picture"] = generator.sample_template("picture")
    slots["here"] = generator.sample_template("here").format(**slots)
    question = generator.sample_template(*template_keys).format(**slots)
    return question[0].upper() + question[1:]


def expand_template(template: str, rng: random.Random) -> str:
    """Replace each "(a|b)" alternation in `template`, innermost first, with an alternative that `rng` selects."""
    while match := _ALTERNATION_PATTERN.search(template):
        alternative = rng.choice(match[1].split("|"))
        template = template[: match.start()] + alternative + template[match.end() :]
    return template


@dataclass(frozen=True)
class _NounPhrase:
    noun: str
    premodifier: str = ""  # For example "red ".
    postmodifier: str = ""  # For example " on the table".

    def get_slots(self, suffix: str = "") -> Slots:
        """Return the inflected forms of the phrase by slot name, with `suffix` appended to each name."""
        plural = is_plural(self.noun)
        text = f"{self.premodifier}{self.noun}{self.postmodifier}"
        slots = {
            "noun": self.noun,
            "it": f"the {text}",
            "a": get_article(self.noun, text) + text,
            "many": f"{self.premodifier}{pluralize(self.noun)}{self._pluralize_postmodifier()}",
            "is": "are" if plural else "is",
            "does": "do" if plural else "does",
            "is_there": "Are there" if plural else "Is there",
        }
        return {name + suffix: value for name, value in slots.items()}

    def _pluralize_postmodifier(self) -> str:
        if pluralize(self.noun) == self.noun:
            return self.postmodifier
        return re.sub("^ that is ", " that are ", self.postmodifier)


@dataclass(frozen=True)
class _QuestionGenerator:
    program: Program
    rng: random.Random

    def sample_template(self, *template_keys: str) -> str:
        """Sample and expand a template of the first of `template_keys` that templates.toml defines."""
        templates = next(_TEMPLATES[key] for key in template_keys if key in _TEMPLATES)
        return self._expand_template(self.rng.choice(templates))

    def select_templates(self) -> TemplateSelection:
        """Return the template keys that match the program's last step, and the values of their slots."""
        last_step = self.program[-1]
        slots: Slots = {}
        for input_index, suffix in zip(last_step.inputs, _SLOT_SUFFIXES, strict=False):
            slots |= self._build_noun_phrase(self._find_entity_step(input_index)).get_slots(suffix)
        function = last_step.function.lower()
        args = last_step.args
        match last_step.function:
            case "Query" if args == ("name",):
                return self._select_name_templates(self.program[last_step.inputs[0]], slots)
            case "Query":
                return [f"query {args[0]}", "query"], slots | {"attribute": args[0]}
            case "Verify" | "Choose" if "role" in last_step.signature.args:
                return [f"{function} relation"], slots | _build_relation_slots(args)
            case "Choose" if len(args) == 1:
                return ["choose comparative"], slots | {"value": args[0]}
            case "Verify" | "Choose":
                return self._select_value_templates(function, args, slots)
            case "And" if self.program[last_step.inputs[0]].function == "Verify":
                first, second = (self.program[input_index].args[0] for input_index in last_step.inputs)
                return ["verify two"], slots | {"value": first, "value2": second}
            case "And" | "Or":
                return ["both" if function == "and" else "either"], slots
            case "Same" | "Different" if len(last_step.inputs) == 1:
                attribute = self._expand_template("(type|type|kind)") if args[0] == "type" else args[0]
                return [f"all {function}"], slots | {"attribute": attribute}
            case "Same" | "Different" | "Compare":
                return [f"{function} {args[0]}", function], slots | {"attribute": args[0]}
            case "Lookup":
                verb = args[0].partition(" ")[0]
                return [f"lookup {verb}", "lookup"], slots | {"relation": _convert_to_base_form(args[0])}
        return [function], slots

    def _expand_template(self, template: str) -> str:
        return expand_template(template, self.rng)

    def _find_entity_step(self, step_index: int) -> Step:
        """Return the nearest step that outputs entities, starting at `step_index` and following first inputs."""
        step = self.program[step_index]
        if step.function in ("Find", "Filter", "Relate"):
            return step
        return self._find_entity_step(step.inputs[0])

    def _build_input_phrase(self, step: Step) -> _NounPhrase:
        return self._build_noun_phrase(self.program[step.inputs[0]])

    def _build_noun_phrase(self, step: Step) -> _NounPhrase:
        if step.function == "Filter":
            return self._build_filter_phrase(step)
        noun = step.args[0]
        if noun == ANY_OBJECT_NAME:
            noun = self._expand_template("(thing|object|item)")
        phrase = _NounPhrase(noun)
        if step.function == "Find":
            return phrase
        if step.args[2] == "subject":
            relative_pronoun = self._expand_template(f" (||that {phrase.get_slots()['is']} )")
            return replace(phrase, postmodifier=relative_pronoun + self._build_predicate(step))
        anchor = self._build_input_phrase(step).get_slots()
        relative_pronoun = self._expand_template(" (that |)")
        return replace(phrase, postmodifier=f"{relative_pronoun}{anchor['it']} {anchor['is']} {step.args[1]}")

    def _build_filter_phrase(self, step: Step) -> _NounPhrase:
        phrase = self._build_input_phrase(step)
        value = step.args[0]
        if _is_position(value):
            return replace(phrase, postmodifier=f" {self._build_location(value)}{phrase.postmodifier}")
        if value.startswith("not ") or (not phrase.postmodifier and self.rng.random() < 0.25):
            verb = phrase.get_slots()["is"]
            return replace(phrase, postmodifier=f" that {verb} {self._build_predicate(step)}{phrase.postmodifier}")
        return replace(phrase, premodifier=f"{value} {phrase.premodifier}")

    def _build_predicate(self, step: Step) -> str:
        """Return the predicate of a Filter step, or of a Relate step that finds the subject: "on the table"."""
        if step.function == "Relate":
            relation = step.args[1]
            if relation.startswith("same "):
                relation = f"the {relation} as"
            return f"{relation} {self._build_input_phrase(step).get_slots()['it']}"
        value = step.args[0]
        if _is_position(value):
            return self._build_location(value)
        return f"made of {value}" if get_attribute_type(value) == "material" else value

    def _build_location(self, side: str) -> str:
        is_horizontal = side in POSITIONS["hposition"]
        prefix = f"on the {side}( side|)" if is_horizontal else f"(in|at) the {side}( part||)"
        return self._expand_template(f"{prefix}( of {self.sample_template('picture')}|)")

    def _select_name_templates(self, input_step: Step, slots: Slots) -> TemplateSelection:
        if input_step.function == "Find":
            return ["name class"], slots
        parent_step = self.program[input_step.inputs[0]]
        has_stacked_modifiers = input_step.function != "Relate" and parent_step.function in ("Filter", "Relate")
        if has_stacked_modifiers or self.rng.random() < 0.2:
            return ["query name"], slots
        noun = (input_step if input_step.function == "Relate" else parent_step).args[0]
        if input_step.function == "Relate" and input_step.args[2] == "object":
            anchor = self._build_noun_phrase(parent_step).get_slots()
            wh_phrase = "What"
            if noun != ANY_OBJECT_NAME:
                wh_phrase = self._expand_template("(What|Which) (kind of |type of |)") + noun
            relation = input_step.args[1]
            slots = {"what": wh_phrase, "anchor": anchor["it"], "anchor_is": anchor["is"], "relation": relation}
            return ["name object"], slots
        template_key = {ANY_OBJECT_NAME: "name what", "person": "name who"}.get(noun, "name that")
        return [template_key], {"noun": noun, "predicate": self._build_predicate(input_step)}

    def _select_value_templates(self, function: str, values: tuple[str, ...], slots: Slots) -> TemplateSelection:
        first_value = values[0]
        value_type = get_attribute_type(first_value)
        for suffix, value in zip(_SLOT_SUFFIXES, values, strict=False):
            slots |= {f"value{suffix}": value, f"a_value{suffix}": get_article(value) + value}
        noun = slots["noun"]
        if noun == SCENE:
            value_type = "place" if value_type in ("place", "room") and function == "verify" else "scene"
        elif first_value in SIDES:
            value_type = "position"
            slots["where"] = self._build_location(first_value)
            slots["at"] = "on" if first_value in POSITIONS["hposition"] else "in"
        elif noun in ("thing", "object", "item") or any(is_kind_of(value, noun) for value in values):
            values_are_nouns = not value_type or all(map(get_category, values))
            value_type = "name" if values_are_nouns else value_type
        return [f"{function} {value_type}", function], slots


def _is_position(value: str) -> bool:
    return value in SIDES or value == "middle"


def _convert_to_base_form(relation: str) -> str:
    """Return `relation` as it reads after an auxiliary verb: "lives in" gives "live in", "is used for" "used for"."""
    verb, _, complement = relation.partition(" ")
    if verb == "is":
        return complement.strip()
    base_verb = "have" if verb == "has" else verb.removesuffix("s")
    return f"{base_verb} {complement}".strip()


def _build_relation_slots(args: tuple[str, ...]) -> Slots:
    name, *relations, _role = args
    first_relation = relations[0]
    if len(relations) > 1 and relations[1].endswith(" of"):
        first_relation = first_relation.removesuffix(" of")
    other_slots = _NounPhrase(name).get_slots()
    return {
        "the_other": other_slots["it"],
        "other_is": other_slots["is"],
        "relation": first_relation,
        "relation2": relations[-1],
    }
