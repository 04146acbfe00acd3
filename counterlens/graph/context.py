"""The components that a graph's nodes use."""

import gc
import hashlib
import threading
import weakref
from collections.abc import Callable, Iterable
from concurrent.futures import ThreadPoolExecutor
from dataclasses import replace
from importlib.metadata import version
from pathlib import Path
from typing import Any, Self

from counterlens.agents.answer_generator import AnswerGenerator
from counterlens.agents.planner.base import Planner
from counterlens.agents.planner.loading import load_planner
from counterlens.agents.prompts import FewShotExample, PromptTemplates
from counterlens.agents.rationale_generator import RationaleGenerator
from counterlens.decoders.backends.langchain import LangChainBackend, get_model_name
from counterlens.decoders.backends.native import load_native_backend
from counterlens.decoders.base import LocalModel, TextGenerator
from counterlens.decoders.fingerprint import get_model_fingerprint
from counterlens.decoders.types import SamplingParams
from counterlens.errors import SetupError
from counterlens.execution.text.reader import TextReader
from counterlens.execution.text.resolution import select_image_edge
from counterlens.execution.tools.base import ObjectDetector
from counterlens.execution.tools.ocr import TextRecognizer, load_recognizer
from counterlens.execution.tools.vqa import QuestionTool
from counterlens.graph.examples import ExampleProvider
from counterlens.graph.image_store import load_images
from counterlens.graph.methods import METHODS
from counterlens.graph.profile import OWN, Profile, find_shipped_profile, read_profile
from counterlens.graph.settings import Settings
from counterlens.images.loading import ImageInput, ImageSource
from counterlens.retrieval.selectors import AlignmentSelector, ExampleSelector
from counterlens.retrieval.store import PairStore
from counterlens.runtime.devices import resolve_model_name, select_device
from counterlens.runtime.release import compute_package_digest
from counterlens.synthesis.starter import load_starter_store

# Receives a model and its name, and returns the model that the graph calls.
ModelWrapper = Callable[[TextGenerator, str], TextGenerator]


class GraphContext:
    """Holds a graph's components, and loads each default one when it is first needed.

    Args:
        settings: The settings that choose the default components.
        planner: Replaces the planner that `settings.planner` names.
        detector: Replaces the default object detector.
        model: Replaces the answering model that `settings.model` names.
        selector: Replaces the example selector over `settings.store`.
        recognizer: Replaces the default text recognizer.
        wrap_model: Wraps every model, for example to cache or record its completions.

    Example:
        >>> with GraphContext(planner=my_planner) as context:
        ...     build_graph(context=context).invoke({"images": ["cup.jpg"], "question": "Is there a spoon?"})
    """

    def __init__(
        self,
        settings: Settings | None = None,
        *,
        planner: Planner | None = None,
        detector: ObjectDetector | None = None,
        model: TextGenerator | None = None,
        selector: ExampleSelector | None = None,
        recognizer: TextRecognizer | None = None,
        wrap_model: ModelWrapper | None = None,
    ) -> None:
        self.settings = settings = settings or Settings()
        self.method = METHODS[settings.method]
        self.rationale_kind = settings.rationale_kind or self.method.rationale_kind
        self.model_name = get_model_name(
            settings.model or resolve_model_name(None, settings.device, settings.precision)
        )
        self.writer_name = get_model_name(settings.rationale_model) if settings.rationale_model else OWN
        self._explicit_profile = read_profile(settings.profile) if settings.profile else None
        self.prompts = PromptTemplates(settings.prompts)
        self._supplied: dict[str, Any] = {
            "planner": planner,
            "detector": detector,
            "model": model,
            "selector": selector,
            "recognizer": recognizer,
        }
        self._wrap_model = wrap_model
        self._components: dict[str, Any] = {}
        self._locks: dict[str, threading.Lock] = {}
        self._derived_contexts: weakref.WeakSet[GraphContext] = weakref.WeakSet()

    @property
    def answers_remotely(self) -> bool:
        """Whether the answering model gives only text, and no log-probabilities."""
        supplied_model = self._supplied["model"]
        return self.settings.answers_remotely if supplied_model is None else not isinstance(supplied_model, LocalModel)

    @property
    def profile(self) -> Profile:
        """The profile that the settings name, or else the shipped one for the model's weights, or an empty one."""
        return self._get_or_load("profile", self._load_profile)

    @property
    def shots(self) -> int:
        """The number of example pairs in a prompt."""
        return self.profile.shots if self.settings.shots is None else self.settings.shots

    def with_settings(self, settings: Settings) -> GraphContext:
        """Return a context for `settings` with the same supplied components. Closing this one closes it too."""
        if settings == self.settings:
            return self
        derived = GraphContext(settings, wrap_model=self._wrap_model, **self._supplied)
        self._derived_contexts.add(derived)
        return derived

    def close(self) -> None:
        """Release the components that this context loaded. A later question loads them again."""
        for name in ("default_model", "detector"):
            if component := self._components.get(name):
                component.close()
        self._components.clear()
        for derived in list(self._derived_contexts):
            derived.close()
        gc.collect()  # a model's modules hold reference cycles

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *exception_info: object) -> None:
        self.close()

    def get_model(self) -> TextGenerator:
        """Return the model that answers."""
        return self._get_or_load("wrapped_model", self._load_wrapped_model)

    def get_planner(self) -> Planner:
        """Return the planner."""
        name = self.method.planner or self.settings.planner
        return self._get_or_load("planner", lambda: load_planner(name, lambda: self.get_selector().store))

    def get_selector(self) -> ExampleSelector:
        """Return the selector of example pairs."""
        return self._get_or_load("selector", self._load_selector)

    def get_detector(self) -> ObjectDetector:
        """Return the object detector."""
        return self._get_or_load("detector", self._load_detector)

    def get_question_tool(self) -> QuestionTool | None:
        """Return the tool that asks the answering model small questions, or None if that model is remote."""
        if self.answers_remotely:
            return None
        return self._get_or_load(
            "question_tool", lambda: QuestionTool(self.create_answer_generator({}).local_model, self.prompts.fill)
        )

    def get_text_reader(self) -> TextReader:
        """Return the reader of the text in images."""
        return self._get_or_load("text_reader", self._create_text_reader)

    def get_example_provider(self) -> ExampleProvider:
        """Return the provider of the method's few-shot examples."""
        return self._get_or_load("example_provider", self._create_example_provider)

    def get_rationale_generator(self) -> RationaleGenerator:
        """Return the rationale generator, on `settings.rationale_model` if that is set."""
        if not self.settings.rationale_model:
            return self.get_local_rationale_generator()
        return self._create_rationale_generator(self._get_or_load("rationale_model", self._load_rationale_model))

    def get_local_rationale_generator(self) -> RationaleGenerator:
        """Return the rationale generator on the answering model."""
        return self._create_rationale_generator(self.get_model())

    def create_answer_generator(self, options: dict[str, Any]) -> AnswerGenerator:
        """Return an answer generator for one question, whose `options` override the settings."""
        settings = self.settings.model_copy(update=options)
        schema = options.get("json_schema")
        sampling_params = SamplingParams(
            max_tokens=settings.answer_tokens,
            temperature=settings.temperature,
            top_p=settings.top_p,
            seed=settings.seed,
            stop=() if schema is not None else tuple(settings.stop),  # it would cut the JSON off
            schema=schema,
            prefix=options.get("answer_prefix", ""),
            frequency_penalty=settings.frequency_penalty,
            presence_penalty=settings.presence_penalty,
            top_logprobs=options.get("top_logprobs", 0),
        )
        return AnswerGenerator(
            self.get_model(), self.prompts, sampling_params, settings.brief, self.method.omitted_fields
        )

    def check_model(self) -> None:
        """Raise `SetupError` for an unusable model. A method that plans does not wait here for the weights."""
        if self.settings.answers_remotely or self._supplied["model"] or not self.method.uses_planner:
            self.get_model()
        elif self.settings.model:
            from counterlens.decoders.loading import load_model_config  # imports transformers, which takes seconds

            load_model_config(self.model_name)

    def preload(self) -> None:
        """Load the models that the method uses, so that a setup error is raised before the first question."""
        with ThreadPoolExecutor() as executor:
            if self.method.uses_glance:
                # A tool's error is not raised here: each question tries again, and its result reports the cause.
                executor.submit(self.get_detector)
                executor.submit(self.get_text_reader)
            self.get_model()
            self.get_rationale_generator()

    def get_model_fingerprint(self) -> str:
        """Return the fingerprint of the answering model's weights, or "" for a remote or supplied model."""
        if self.settings.answers_remotely or self._supplied["model"] is not None:
            return ""
        return get_model_fingerprint(self.model_name)

    def get_fingerprint(self) -> dict[str, Any]:
        """Return, as JSON values, everything beside the settings that decides an answer. It loads no weights."""
        settings = self.settings
        planner_files = sorted(Path(settings.planner).expanduser().glob("*.safetensors")) if settings.planner else []
        return {
            "release": [version("counterlens"), compute_package_digest()],
            "model": self.get_model_fingerprint() or self.model_name,
            "writer": self.writer_name,
            "planner": [hashlib.sha256(path.read_bytes()).hexdigest() for path in planner_files],
            "profile": self.profile.model_dump(),
            "prompts": self.prompts.templates,
            "store": len(PairStore(settings.store)) if settings.store and self.method.uses_planner else None,
            "components": {
                name: type(value).__qualname__ for name, value in self._supplied.items() if value is not None
            },
        }

    def get_explicit_rationale_weight(self, options: dict[str, Any]) -> float | None:
        """Return the λ that the user set in `options` or the settings, if any."""
        return options.get("rationale_weight", self.settings.rationale_weight)

    def get_rationale_weight(self, writer: str, options: dict[str, Any]) -> float:
        """Return the λ for a rationale by `writer`: the user's, or else the profile's."""
        explicit_weight = self.get_explicit_rationale_weight(options)
        return self.profile.get_rationale_weight(writer) if explicit_weight is None else explicit_weight

    def load_images(self, images: Iterable[ImageSource], edge: int | None = None) -> list[ImageInput]:
        """Return the pages of `images`, for the model to see at `edge` pixels, or else at the settings' edge.

        If neither is set, the edge follows each page's size. Only `auto` starts from the model's default edge.
        """
        pages = load_images(images)
        edge = edge or self.settings.image_edge
        if edge or self.method.uses_glance or self.answers_remotely:
            return [replace(page, edge=edge) for page in pages]
        model = self.create_answer_generator({}).local_model
        return [replace(page, edge=select_image_edge(page.size, model)) for page in pages]

    def load_examples(self, pair_id: str) -> list[FewShotExample]:
        """Return the sides of the pair `pair_id` that the method shows."""
        return self.get_example_provider().load_examples(pair_id)

    def _get_or_load[Component](self, name: str, load: Callable[[], Component]) -> Component:
        """Return the supplied or loaded component `name`. Each has its own lock, so that loads run in parallel."""
        if self._supplied.get(name) is not None:
            return self._supplied[name]
        with self._locks.setdefault(name, threading.Lock()):
            component = self._components.get(name)
            if component is None:
                component = self._components[name] = load()
            return component

    def _load_wrapped_model(self) -> TextGenerator:
        settings = self.settings
        if self._supplied["model"] is not None:
            model = self._supplied["model"]
        elif settings.answers_remotely:
            model = self._connect_remote_model(settings.model)
        else:
            model = load_native_backend(
                self.model_name, settings.precision, settings.device, settings.compiled, settings.backend
            )
            self._components["default_model"] = model
        return self._wrap(model, self.model_name)

    def _load_rationale_model(self) -> TextGenerator:
        return self._wrap(self._connect_remote_model(self.settings.rationale_model), self.writer_name)

    def _connect_remote_model(self, model: Any) -> TextGenerator:
        settings = self.settings
        return LangChainBackend.from_model(model, settings.remote_url, settings.remote_timeout, settings.remote_retries)

    def _wrap(self, model: TextGenerator, name: str) -> TextGenerator:
        return self._wrap_model(model, name) if self._wrap_model else model

    def _load_selector(self) -> ExampleSelector:
        store = PairStore(self.settings.store) if self.settings.store else load_starter_store()
        return AlignmentSelector(store)

    def _load_detector(self) -> ObjectDetector:
        from counterlens.execution.tools.detector import load_detector  # imports transformers, which takes seconds

        return load_detector(select_device(self.settings.device), self.settings.precision == "exact")

    def _create_text_reader(self) -> TextReader:
        model = None if self.answers_remotely else self.create_answer_generator({}).local_model
        return TextReader(self._get_or_load("recognizer", load_recognizer), model, self.prompts.fill)

    def _load_profile(self) -> Profile:
        profile = self._explicit_profile
        if profile is None:
            return find_shipped_profile(self.get_model_fingerprint())
        if profile.fingerprint:
            is_for_model = self.get_model_fingerprint() in ("", profile.fingerprint)
        else:
            is_for_model = profile.model in ("", self.model_name)
        if not is_for_model:
            raise SetupError(
                f"profile {self.settings.profile}: made for the weights of {profile.model}, not {self.model_name}"
            )
        return profile

    def _create_rationale_generator(self, model: TextGenerator) -> RationaleGenerator:
        return RationaleGenerator(
            model, self.prompts, self.rationale_kind, self.settings.rationale_tokens, self.settings.seed
        )

    def _create_example_provider(self) -> ExampleProvider:
        return ExampleProvider(
            self.get_selector(), self.method, self.shots, self.settings.image_edge, self.get_model, self.prompts
        )
