"""A `LocalModel` whose completions and multiple-choice answers a test supplies."""

import math
import re

from counterlens import ChatCounterlens, GraphContext, Settings
from counterlens.decoders.types import CompletionOutput

DIRECT_ANSWER_OPTIONS = ("reply:", "look_at_image:")


class ScriptedModel:
    """Returns `completions` in order, repeating the last. A callable one receives the token callback.

    Each of `selections` is the start of the option that one multiple-choice prompt selects, with `probability`. When
    they are used up, it selects no tool.
    """

    default_image_edge = max_image_edge = 512
    context_length = 8192

    def __init__(self, *completions, selections=(), probability=0.9):
        self.completions = list(completions)
        self.selections = list(selections)
        self.probability = probability
        self.requests = []
        self.selection_prompts = []

    def generate(self, prompt, sampling_params, on_token=None):
        self.requests.append((prompt, sampling_params))
        text = self.completions.pop(0) if len(self.completions) > 1 else self.completions[0]
        on_token = on_token or (lambda text: None)
        text = sampling_params.prefix + (text(on_token) if callable(text) else text)
        on_token(text)
        return CompletionOutput(text, self.count_tokens(text), cut_off=False, prompt_tokens=10)

    def generate_combined(self, streams, combiner, sampling_params, on_token=None):
        return self.generate(streams[0], sampling_params, on_token)

    def score_candidates(self, requests, first_token_only=False):
        selection = self.selections.pop(0) if self.selections else DIRECT_ANSWER_OPTIONS
        self.selection_prompts.append(get_prompt_text(requests[0][0]))
        return [self._score_options(prompt, selection) for prompt, _ in requests]

    def _score_options(self, prompt, selection):
        options = re.findall(r"^[A-Z]\. (.*)", get_prompt_text(prompt), re.MULTILINE)
        other_probability = (1 - self.probability) / (len(options) - 1)
        return [math.log(self.probability if option.startswith(selection) else other_probability) for option in options]

    def select_best_candidate(self, prompt, candidates):
        return candidates[0], 0.0

    def count_tokens(self, text):
        return len(text.split())


def get_prompt_text(prompt):
    return "\n".join(part for message in prompt for part in message.parts if isinstance(part, str))


def create_scripted_chat(model, **fields):
    """Return a chat model that answers with `model` under the method `direct`."""
    return ChatCounterlens(context=GraphContext(Settings(model="scripted", method="direct"), model=model), **fields)
