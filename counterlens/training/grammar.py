"""A synchronous grammar, defined in `grammar.toml`, that generates a question and its program together."""

import random
import re
from collections.abc import Callable
from itertools import accumulate
from typing import NamedTuple

from counterlens.agents.planner.operations import disassemble_program
from counterlens.agents.planner.tokenization import MAX_WORDS, split_words, to_participle
from counterlens.programs.inflection import is_plural, pluralize, singularize
from counterlens.programs.parser import parse_program
from counterlens.runtime.files import read_package_toml
from counterlens.synthesis.questions.templates import expand_template
from counterlens.training.dataset import TrainingExample
from counterlens.training.vocabulary import Vocabulary, sample_pseudoword

_RULE_PATTERN = re.compile(r"(?:([\d.]+)\* )?(.*?)(?: => (.*))?")
_SYMBOL_PATTERN = re.compile(r"\{(?P<key>(?P<name>[a-z_]+)(?P<index>\d?))\}")
_PLURAL_VERBS = {"is": "are", "does": "do", "has": "have", "was": "were", "looks": "look"}


class Phrase(NamedTuple):
    """The expansion of a grammar symbol."""

    text: str
    semantics: str  # a parameter, or steps: "Find(dog) Filter(red)"
    is_plural: bool | None = None  # None unless it is a noun phrase


TerminalSampler = Callable[[random.Random], Phrase]


class _WeightedRules:
    def __init__(self, lines: list[str]) -> None:
        parsed_rules = [match.groups() for match in map(_RULE_PATTERN.fullmatch, lines) if match]
        self._rules = [(template, semantics) for _, template, semantics in parsed_rules]
        self._cumulative_weights = list(accumulate(float(weight or 1) for weight, _, _ in parsed_rules))

    def sample_rule(self, rng: random.Random) -> tuple[str, str | None]:
        return rng.choices(self._rules, cum_weights=self._cumulative_weights)[0]


class Grammar:
    """Samples from the rules of `grammar.toml`, with terminals from `vocabulary`."""

    def __init__(self, vocabulary: Vocabulary) -> None:
        tables = read_package_toml(__package__, "grammar.toml")
        self._rules = {name: _WeightedRules(lines) for name, lines in tables["rules"].items()}
        self._terminal_samplers = _create_terminal_samplers(tables["words"], vocabulary)

    def sample_pair(self, rng: random.Random) -> tuple[TrainingExample, TrainingExample]:
        """Return an example and its counterfactual, which has the same derivation and other terminals."""
        derivation_seed = rng.random()
        return self._sample_example(derivation_seed, rng), self._sample_example(derivation_seed, rng)

    def _sample_example(self, derivation_seed: float, terminal_rng: random.Random) -> TrainingExample:
        phrase = self.expand_symbol("question", random.Random(derivation_seed), terminal_rng)
        words = split_words(re.sub(r"\ba (?=[aeio])", "an ", phrase.text))
        return TrainingExample(words[-MAX_WORDS:], *disassemble_program(parse_program(phrase.semantics)))

    def expand_symbol(self, symbol: str, rng: random.Random, terminal_rng: random.Random | None = None) -> Phrase:
        """Expand `symbol`. `rng` samples its rules, and its words too unless `terminal_rng` is given."""
        if symbol in self._terminal_samplers:
            return self._terminal_samplers[symbol](terminal_rng or rng)
        template, semantics_template = self._rules[symbol].sample_rule(rng)
        template = expand_template(template, rng)
        symbols = {key: name for key, name, _ in _SYMBOL_PATTERN.findall(template) if name not in _PLURAL_VERBS}
        children = {key: self.expand_symbol(name, rng, terminal_rng) for key, name in symbols.items()}
        plural_flags = [child.is_plural for child in children.values() if child.is_plural is not None]

        def substitute_text(match: re.Match[str]) -> str:
            if match["key"] in children:
                return children[match["key"]].text
            subject_index = int(match["index"] or 1) - 1
            has_plural_subject = subject_index < len(plural_flags) and plural_flags[subject_index]
            return _PLURAL_VERBS[match["name"]] if has_plural_subject else match["name"]

        def substitute_semantics(match: re.Match[str]) -> str:
            return "" if match["key"] in _PLURAL_VERBS else children[match["key"]].semantics

        return Phrase(
            text=_SYMBOL_PATTERN.sub(substitute_text, template),
            semantics=_SYMBOL_PATTERN.sub(substitute_semantics, semantics_template or template),
            is_plural=plural_flags[0] if plural_flags else None,
        )


def _create_terminal_samplers(word_tables: dict[str, str], vocabulary: Vocabulary) -> dict[str, TerminalSampler]:
    def create_uniform_sampler(words: list[str]) -> TerminalSampler:
        return lambda rng: _create_literal(rng.choice(words))

    word_lists = {name: [word.strip() for word in text.split(",")] for name, text in word_tables.items()}
    word_lists |= {name: vocabulary.values[name] for name in ("color", "weather", "shape", "size", "pose", "activity")}
    word_lists |= {"place": vocabulary.places, "known_relation": vocabulary.relations}
    samplers = {name: create_uniform_sampler(words) for name, words in word_lists.items()}
    return samplers | {
        "known_value": lambda rng: _create_literal(vocabulary.sample_value(rng)),
        "rare_word": lambda rng: _create_literal(rng.choice(vocabulary.rare_words)),
        "pseudoword": lambda rng: _create_literal(sample_pseudoword(rng)),
        "small_integer": lambda rng: _create_literal(str(rng.randint(2, 12))),
        "integer": lambda rng: _create_literal(str(int(10 ** rng.uniform(0, 3.3)))),
        "decimal": lambda rng: _create_literal(f"{10 ** rng.uniform(-0.7, 2):.{rng.randint(1, 2)}f}"),
        "fraction": lambda rng: _create_literal(_sample_fraction(rng)),
        "year": lambda rng: _create_literal(str(rng.randint(1975, 2030))),
        "clock_time": lambda rng: _create_literal(f"{rng.randint(1, 12)}:{rng.randrange(0, 60, 5):02}"),
        "singular": lambda rng: _create_noun(vocabulary.sample_noun(rng)),
        "plural": lambda rng: _create_noun(pluralize(vocabulary.sample_noun(rng))),
        "generic": lambda rng: _create_generic_noun(pluralize(vocabulary.sample_noun(rng))),
        "categories": lambda rng: _create_generic_noun(pluralize(rng.choice(word_lists["category"]))),
        "person": lambda rng: _create_noun(rng.choice(vocabulary.categories["person"])),
        "verb": lambda rng: _create_verb(rng.choice(word_lists["verb"]), str),
        "verbs": lambda rng: _create_verb(rng.choice(word_lists["verb"]), pluralize),
        "participle": lambda rng: _create_verb(rng.choice(word_lists["verb"]), to_participle),
    }


def _sample_fraction(rng: random.Random) -> str:
    denominator = rng.choice([2, 3, 4, 5, 8, 10])
    whole_part = rng.choice(["", f"{rng.randint(1, 9)} ", f"{rng.randint(1, 9)}+"])
    return f"{whole_part}{rng.randrange(1, denominator)}/{denominator}"


def _create_literal(text: str) -> Phrase:
    return Phrase(text, text)


def _create_noun(noun: str) -> Phrase:
    return Phrase(noun, noun, is_plural(noun))


def _create_generic_noun(plural: str) -> Phrase:
    """In "any dogs" the parameter is "dog", as in GQA."""
    return Phrase(plural, singularize(plural) or plural, is_plural(plural))


def _create_verb(verb_phrase: str, inflect: Callable[[str], str]) -> Phrase:
    verb, separator, particle = verb_phrase.partition(" ")
    return Phrase(inflect(verb) + separator + particle, to_participle(verb) + separator + particle)
