"""Fake components and a page object for the tests of the chat page."""

import math
import threading

import torch
from playwright.sync_api import expect

from counterlens.agents.planner.base import Plan
from counterlens.decoders.messages import get_prompt_images
from counterlens.decoders.types import CompletionOutput, OutputToken
from counterlens.programs.parser import parse_program
from counterlens.retrieval.selectors import AlignmentSelector
from tests.fake_local_model import FakeLocalModel

RATIONALE_TOKENS = 33  # The token limit by which `TwoColorModel` recognizes a request for a rationale.
PHONE_VIEWPORT = {"width": 390, "height": 844}
COLORS = ("red", "green")


def get_prompt_text(prompt):
    return " ".join(part for message in prompt for part in message.parts if isinstance(part, str))


class TwoColorModel(FakeLocalModel):
    """A `LocalModel` that answers "It is red." or "It is green.".

    Each stream gives 0.9 to one color: green if its prompt has that word, and red otherwise. So a rationale that says
    green overrules the image if λ > 1. While `can_finish` is clear, an answer pauses after its first token.
    """

    def __init__(self):
        super().__init__({"left": {"Left": 0.9, "Right": 0.1}})
        self.rationale = "The circle looks red."
        self.rationale_count = 0
        self.answer_streams = []
        self.can_finish = threading.Event()
        self.can_finish.set()

    @property
    def last_prompt(self):
        return self.answer_streams[-1][0]

    @property
    def last_images(self):
        return [image.decode() for image in get_prompt_images(self.last_prompt)]

    def generate(self, prompt, sampling_params, on_token=None):
        if sampling_params.max_tokens != RATIONALE_TOKENS:
            return self.generate_combined((prompt,), lambda logprobs: logprobs[0], sampling_params, on_token)
        self.rationale_count += 1
        if on_token:
            on_token(self.rationale)
        return CompletionOutput(self.rationale, self.count_tokens(self.rationale), cut_off=False)

    def generate_combined(self, streams, combiner, sampling_params, on_token=None):
        self.answer_streams.append(streams)
        on_token = on_token or (lambda text: None)
        says_green = ["green" in get_prompt_text(stream[-1:]) for stream in streams]
        logprobs = torch.tensor([[0.1, 0.9] if is_green else [0.9, 0.1] for is_green in says_green]).log()
        color_index = int(combiner(logprobs).argmax())
        tokens = (
            OutputToken(0, "It is", 0.0, (0.0,) * len(streams)),
            OutputToken(1, f" {COLORS[color_index]}.", math.log(0.9), tuple(logprobs[:, color_index].tolist())),
        )
        on_token(tokens[0].text)
        while not self.can_finish.wait(0.02):
            on_token("")  # Raises if the run was cancelled.
        on_token(tokens[1].text)
        return CompletionOutput(tokens[0].text + tokens[1].text, len(tokens), cut_off=False, tokens=tokens)


class FixedPlanner:
    """Gives every question the same program."""

    def plan(self, question):
        return Plan(parse_program("Find(square), Choose(circle, to the left of, to the right of, subject)"), 1.0)

    def plan_all(self, questions):
        return [self.plan(question) for question in questions]


class FirstPairSelector(AlignmentSelector):
    """Selects the store's first pair, so that no embedding model is loaded."""

    def select(self, program, count, test_images=()):
        return [(next(pair for pair in self.store if pair.counterfactual), 0)]


class ChatPage:
    """The chat page in one browser tab."""

    def __init__(self, page):
        self.page = page
        self.question_field = page.get_by_role("textbox", name="Question")
        self.message = page.locator("#message")
        self.cards = page.locator(".turn")
        self.card = self.cards.last

    def attach_files(self, files, event_type="drop"):
        """Deliver `files`, a dict from name to bytes, as a browser delivers a drop or a paste."""
        script = """([files, type]) => {
            const transfer = new DataTransfer();
            for (const [name, bytes] of files) transfer.items.add(new File([new Uint8Array(bytes)], name));
            const [EventType, key] = type === "drop" ? [DragEvent, "dataTransfer"] : [ClipboardEvent, "clipboardData"];
            document.querySelector("main").dispatchEvent(new EventType(type, {[key]: transfer, bubbles: true}));
        }"""
        self.page.evaluate(script, [[[name, list(data)] for name, data in files.items()], event_type])

    def submit_question(self, question):
        self.question_field.fill(question)
        self.question_field.press("Enter")

    def start_question(self, question, image_path=None):
        """Submit `question`, and wait for its card."""
        card_count = self.cards.count()
        if image_path:
            self.attach_files({image_path.name: image_path.read_bytes()})
        self.submit_question(question)
        expect(self.cards).to_have_count(card_count + 1)

    def ask_question(self, question, image_path=None):
        self.start_question(question, image_path)
        self.wait_until_idle()

    def wait_until_idle(self):
        expect(self.page.locator(".turn[aria-busy=true]")).to_have_count(0)

    def redo_with_rationale(self, rationale):
        self.card.get_by_role("textbox", name="Rationale").fill(rationale)
        self.card.get_by_role("button", name="Redo the answer").click()

    def select_method(self, method):
        if not self.page.locator("#options").is_visible():
            self.page.locator("#toggle-options").click()
        self.page.get_by_role("combobox", name="Method").select_option(method)


def has_horizontal_overflow(page):
    return page.evaluate("document.documentElement.scrollWidth > document.documentElement.clientWidth")
