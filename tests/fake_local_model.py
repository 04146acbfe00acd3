"""A `LocalModel` whose probabilities a test chooses."""

import math

from counterlens.decoders.messages import get_prompt_images
from counterlens.decoders.types import CompletionOutput, OutputToken, TokenLogprob

DEFAULT_YES_PROBABILITY = 0.9


class FakeLocalModel:
    """Answers from `answers`, which maps a text in the prompt to {answer: probability}, or to the probability of yes.

    An entry may be a function of the prompt's images. The first entry whose text is in the last turn applies.
    """

    default_image_edge = 512
    max_image_edge = 2048
    context_length = 8192

    def __init__(self, answers):
        self.answers = answers
        self.prompts = []

    def count_tokens(self, text):
        return len(text.split())

    def generate(self, prompt, sampling_params, on_token=None):
        probabilities = sorted(self._get_probabilities(prompt).items(), key=lambda item: -item[1])
        alternatives = tuple(TokenLogprob(0, text, math.log(probability)) for text, probability in probabilities)
        best = alternatives[0]
        if on_token:
            on_token(best.text)
        token = OutputToken(0, best.text, best.logprob, (best.logprob,), alternatives)
        return CompletionOutput(best.text, 1, False, (token,), 10)

    def generate_combined(self, streams, combiner, sampling_params, on_token=None):
        output = self.generate(streams[-1], sampling_params, on_token)
        token = output.tokens[0]
        return CompletionOutput(output.text, 1, False, (OutputToken(0, token.text, token.logprob, (0.0, 0.0)),), 10)

    def score_candidates(self, requests, first_token_only=False):
        scores = []
        for prompt, candidates in requests:
            probabilities = {text.lower(): value for text, value in self._get_probabilities(prompt).items()}
            scores.append([math.log(probabilities.get(candidate.lower(), 1e-6)) for candidate in candidates])
        return scores

    def select_best_candidate(self, prompt, candidates):
        [scores] = self.score_candidates([(prompt, candidates)])
        return max(zip(candidates, scores, strict=True), key=lambda item: item[1])

    def _get_probabilities(self, prompt):
        self.prompts.append(prompt)
        text = "".join(part for part in prompt[-1].parts if isinstance(part, str))
        entry = next((entry for key, entry in self.answers.items() if key in text), DEFAULT_YES_PROBABILITY)
        if callable(entry):
            entry = entry(get_prompt_images(prompt))
        return entry if isinstance(entry, dict) else {"Yes": entry, "No": 1 - entry}
