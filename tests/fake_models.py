"""A model that needs no weights, for tests of the code around the graph."""

from counterlens import GraphContext, Settings
from counterlens.decoders.types import CompletionOutput


class ScriptedModel:
    """Answers with the value of the first key of `answers` that the last message contains."""

    def __init__(self, answers):
        self.answers = answers
        self.prompts = []

    def generate(self, prompt, sampling_params, on_token=None):
        text = " ".join(part for part in prompt[-1].parts if isinstance(part, str))
        self.prompts.append(text)
        answer = next(answer for key, answer in self.answers.items() if key in text)
        return CompletionOutput(answer, token_count=1, cut_off=False)

    def create_context(self):
        return GraphContext(Settings(method="direct"), model=self)
