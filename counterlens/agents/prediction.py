"""One stream's short answer to a question, with the log-probabilities of its alternatives."""

import math
from collections.abc import Callable, Hashable, Iterable
from dataclasses import dataclass
from typing import Any, Self

import numpy as np

from counterlens.agents.candidates import CandidateSet, QuestionType, parse_value
from counterlens.agents.prompts import PromptTemplates
from counterlens.decoders.base import LocalModel, TokenCallback
from counterlens.decoders.messages import Prompt
from counterlens.decoders.types import CompletionOutput, SamplingParams, TokenLogprob
from counterlens.programs.inflection import pluralize
from counterlens.programs.ontology import ATTRIBUTES, CATEGORIES, get_attribute_type

MAX_ANSWER_TOKENS = 24
ALTERNATIVE_COUNT = 20
MAX_PHRASE_CANDIDATES = 12
MIN_CANDIDATE_MASS = 0.02  # with less probability on the allowed answers, the model is giving another kind of answer
MIN_WORD_LENGTH = 4  # a shorter token is more often the start of a word than a word
COMPLETION_PENALTY = 1.5  # in nats, for a word of which only the first token was scored

# Receives the text of the question's turn, and returns a stream's prompt.
PromptBuilder = Callable[[str], Prompt]

_KNOWN_WORDS = tuple(dict.fromkeys(word for words in (*CATEGORIES.values(), *ATTRIBUTES.values()) for word in words))


@dataclass(frozen=True)
class Prediction:
    """A stream's answer.

    Attributes:
        question_type: The kind of answer that was given, which may differ from the kind that was planned.
        logprobs: The log-probability of each candidate value. The stream's own answer comes first.
        prompt_tokens: The length of the stream's prompt.
        is_complete: False if the answer was longer than a short answer may be.
    """

    question_type: QuestionType
    logprobs: dict[Hashable, float]
    prompt_tokens: int | None = None
    is_complete: bool = True

    @property
    def value(self) -> Any:
        """The stream's own answer."""
        return next(iter(self.logprobs))

    def get_hypotheses(self) -> dict[Hashable, float]:
        """Return each candidate with its probability."""
        return {value: math.exp(logprob) for value, logprob in self.logprobs.items()}

    def to_json(self) -> dict[str, Any]:
        """Return it as plain values, for the graph's state."""
        candidates = [[value, logprob] for value, logprob in self.logprobs.items()]
        return {"question_type": str(self.question_type), "candidates": candidates, "prompt_tokens": self.prompt_tokens}

    @classmethod
    def from_json(cls, fields: dict[str, Any]) -> Self:
        """Return the prediction whose `to_json` gave `fields`."""
        return cls(QuestionType(fields["question_type"]), dict(fields["candidates"]), fields["prompt_tokens"])


@dataclass(frozen=True)
class Predictor:
    """Asks `model` for short answers, with the templates in `prompts`. `on_token` may cancel a request."""

    model: LocalModel
    prompts: PromptTemplates
    on_token: TokenCallback | None = None

    def predict(self, build_prompt: PromptBuilder, question: str, candidates: CandidateSet) -> Prediction:
        """Return the answer to `question`, among `candidates`, of the stream that `build_prompt` conditions."""
        if candidates.is_closed:
            return self._predict_listed_choice(build_prompt, question, candidates)
        prompt = build_prompt(self.prompts.fill("brief", question=question))
        sampling_params = SamplingParams(MAX_ANSWER_TOKENS, top_logprobs=ALTERNATIVE_COUNT)
        output = self.model.generate(prompt, sampling_params, self.on_token)
        if candidates.question_type == QuestionType.BOOLEAN:
            logprobs = self._score_options(prompt, output, {True: "yes", False: "no"})
        elif candidates.question_type == QuestionType.CHOICE:
            logprobs = self._score_options(prompt, output, {choice: choice for choice in candidates.choices})
        else:
            return self._collect_phrases(output, candidates.question_type)
        if _is_other_answer(output, logprobs, candidates):
            return self._collect_phrases(output, QuestionType.PHRASE)
        return Prediction(candidates.question_type, _sort_descending(logprobs), output.prompt_tokens)

    def _predict_listed_choice(
        self, build_prompt: PromptBuilder, question: str, candidates: CandidateSet
    ) -> Prediction:
        prompt = build_prompt(format_choices(self.prompts, question, candidates))
        labels = candidates.get_prompt_labels()
        if labels:
            # Models answer in either form, and put nearly all probability on the one that they were trained with.
            spellings = [*labels, *(f"Answer: {label}" for label in labels)]
            scores = np.logaddexp(*np.reshape(self.model.score_candidates([(prompt, spellings)])[0], (2, -1))).tolist()
        else:
            scores = self.model.score_candidates([(prompt, [f"{choice}." for choice in candidates.choices])])[0]
        return Prediction(QuestionType.CHOICE, _sort_descending(dict(zip(candidates.choices, scores, strict=True))))

    def _score_options(self, prompt: Prompt, output: CompletionOutput, options: dict[Any, str]) -> dict[Any, float]:
        """Read the options' probabilities from the first token's alternatives, or else score them in full."""
        alternatives = _get_first_alternatives(output)
        logprobs = {}
        for value, text in options.items():
            matches = [token.logprob for token in alternatives if token.text.strip().lower() == text.lower()]
            if matches:
                logprobs[value] = float(np.logaddexp.reduce(matches))
        if len(logprobs) == len(options):
            return logprobs
        scores = self.model.score_candidates([(prompt, list(options.values()))])[0]
        return dict(zip(options, scores, strict=True)) | logprobs

    def _collect_phrases(self, output: CompletionOutput, planned_type: QuestionType) -> Prediction:
        """Return the generated answer, with the words that the alternatives of its first token spell or start."""
        answer = self._restore_case(parse_value(output.text))
        is_number = type(answer) in (int, float)
        logprobs: dict[Hashable, float] = {answer: sum(token.logprob for token in output.tokens)}
        alternatives = _get_first_alternatives(output)
        for value, logprob in self._complete_tokens(alternatives[1:], planned_type == QuestionType.NUMBER or is_number):
            if value in logprobs or len(logprobs) < MAX_PHRASE_CANDIDATES:
                logprobs[value] = float(np.logaddexp(logprobs.get(value, -math.inf), logprob))
        question_type = QuestionType.NUMBER if planned_type == QuestionType.NUMBER else QuestionType.PHRASE
        return Prediction(question_type, logprobs, output.prompt_tokens, not output.cut_off)

    def _complete_tokens(self, tokens: Iterable[TokenLogprob], is_number: bool) -> list[tuple[Hashable, float]]:
        completions: list[tuple[Hashable, float]] = []
        for token in tokens:
            text = token.text.strip()
            value = parse_value(text.lower())
            if is_number or not text.isalpha() or not isinstance(value, str):
                completions += [(value, token.logprob)] if is_number and type(value) is int else []
            elif value in _KNOWN_WORDS or (len(value) >= MIN_WORD_LENGTH and self._is_single_token(value)):
                completions.append((value, token.logprob))
            elif len(value) > 1:
                words = [word for word in _KNOWN_WORDS if pluralize(word).startswith(value)]
                completions += [
                    (word, token.logprob - COMPLETION_PENALTY)
                    for word in words
                    if not self._is_single_token(word.capitalize())
                ]
        return sorted(completions, key=lambda completion: -completion[1])

    def _is_single_token(self, word: str) -> bool:
        return self.model.count_tokens(f" {word}") == 1

    def _restore_case(self, value: Any) -> Any:
        """Undo the capital that starts a sentence. A proper name takes fewer tokens with its capital, and keeps it."""
        if not isinstance(value, str) or not value[1:].islower():
            return value
        first_word = value.split()[0]
        is_proper_name = self.model.count_tokens(f" {first_word}") < self.model.count_tokens(f" {first_word.lower()}")
        return value if is_proper_name else value.lower()


def format_choices(prompts: PromptTemplates, question: str, candidates: CandidateSet) -> str:
    """Return `question` with the options of `candidates` listed under it."""
    labels = candidates.get_prompt_labels()
    if not labels:
        return prompts.fill("unlettered-choices", question=question, choices="\n".join(candidates.choices))
    lines = [f"{label}. {choice}" for label, choice in zip(labels, candidates.choices, strict=True)]
    return prompts.fill("lettered-choices", question=question, choices="\n".join(lines))


def _get_first_alternatives(output: CompletionOutput) -> tuple[TokenLogprob, ...]:
    """Return the alternatives of the first token that is not white space, most probable first."""
    return next((token.top_logprobs for token in output.tokens if token.text.strip()), ())


def _is_other_answer(output: CompletionOutput, logprobs: dict[Any, float], candidates: CandidateSet) -> bool:
    """Return whether the model rejects the options: it says "green" to "red or blue?", or the plan is wrong."""
    mass = sum(map(math.exp, logprobs.values()))
    if candidates.question_type == QuestionType.BOOLEAN:
        return mass < MIN_CANDIDATE_MASS / 10
    answer = output.text.lower().removesuffix(".")
    is_third_value = get_attribute_type(answer) and get_attribute_type(answer) == get_attribute_type(
        candidates.choices[0]
    )
    is_rejection = answer in ("neither", "none") or (is_third_value and not candidates.find_choice(answer))
    return bool(is_rejection) and mass < MIN_CANDIDATE_MASS


def _sort_descending(logprobs: dict[Any, float]) -> dict[Any, float]:
    return dict(sorted(logprobs.items(), key=lambda item: -item[1]))
