"""Generates the pairs of one image: edit the scene graph, render the edit, and find questions whose answer changes."""

import random
from collections import Counter
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace
from itertools import islice
from typing import TYPE_CHECKING

from counterlens.datasets.photos import AnnotatedImage
from counterlens.images.loading import ImageInput
from counterlens.programs.ontology import are_compatible_nouns, get_category, is_kind_of
from counterlens.programs.pairs import Example, Pair, assign_split, classify_skill
from counterlens.programs.scene_graph import Entity, SceneGraph
from counterlens.programs.schema import Program, get_function_names
from counterlens.synthesis.answerability import ProgramResult, execute_if_answerable, is_referable
from counterlens.synthesis.editing.canvas import Canvas, get_box, is_object, open_canvas
from counterlens.synthesis.editing.editors import ImageEditor, PixelEditor
from counterlens.synthesis.editing.instance_bank import InstanceBank, is_movable
from counterlens.synthesis.editing.rules import EDIT_RULES, EditRules, GraphEdit
from counterlens.synthesis.questions.sampler import SAMPLERS_BY_QUESTION_TYPE, ProgramSampler
from counterlens.synthesis.questions.templates import generate_question

if TYPE_CHECKING:
    from counterlens.synthesis.editing.validator import EditValidator

SAMPLES_PER_QUESTION_TYPE = 8
SECOND_EDIT_PROBABILITY = 0.2

PairWithImages = tuple[Pair, tuple[ImageInput, ImageInput]]  # the original image, then the counterfactual one


@dataclass(frozen=True)
class SynthesisConfig:
    """The parameters of pair generation.

    Attributes:
        seed: The seed of all sampling.
        edits_per_image: The number of edits attempted on each image.
        max_questions_per_edit: The maximum number of questions for each edited image.
    """

    seed: int = 0
    edits_per_image: int = 96
    max_questions_per_edit: int = 6


class AnswerBalancer:
    """Keeps "no" to "yes" as frequent as "yes" to "no" within one image, and likewise for counts.

    Insertion succeeds more often than removal, so an edited image would otherwise predict "yes".
    """

    def __init__(self) -> None:
        self._transition_counts: Counter[tuple[str, str]] = Counter()

    def try_add_transition(self, old_answer: str, new_answer: str) -> bool:
        """Record the change from `old_answer` to `new_answer` and return True, unless it is overrepresented."""
        counts = self._transition_counts
        needs_balance = old_answer in ("yes", "no") or old_answer.isdigit()
        if needs_balance and counts[old_answer, new_answer] > counts[new_answer, old_answer]:
            return False
        counts[old_answer, new_answer] += 1
        return True


class PairGenerator:
    """Generates original/counterfactual pairs.

    Args:
        source_name: The prefix of each pair's `source`.
        images: All images of the source, from which inserted instances are cut.
        config: The generation parameters.
        editor: Renders the edits. The default is a `PixelEditor`.
        validator: Rejects badly rendered edits. None accepts all.
    """

    def __init__(
        self,
        source_name: str,
        images: Sequence[AnnotatedImage],
        config: SynthesisConfig,
        editor: ImageEditor | None = None,
        validator: EditValidator | None = None,
    ) -> None:
        self.source_name = source_name
        self.images = images
        self.config = config
        self.rejected_edit_count = 0
        self._editor = editor or PixelEditor()
        self._validator = validator
        self._instance_bank = InstanceBank(images)
        self._category_counts = Counter(
            get_category(entity.name) for image in images for entity in image.graph.entities
        )

    def generate_pairs(self, image: AnnotatedImage) -> Iterator[PairWithImages]:
        """Yield the pairs of `image`. Its digest seeds the sampling, so a resumed build yields the same pairs."""
        canvas = open_canvas(image)
        digest = image.load_image().digest
        split = assign_split(digest)
        original_image = ImageInput.from_pil(canvas.image, lossless=False)
        seen_labels = set()
        balancer = AnswerBalancer()
        for attempt in range(self.config.edits_per_image):
            rng = random.Random(f"{self.config.seed} {digest} {attempt}")
            rules = EditRules(canvas, rng, self._instance_bank, split, self._category_counts)
            edited_canvas, edits = self._sample_edits(rules, attempt)
            labels = tuple(edit.label for edit in edits)
            if not edits or labels in seen_labels:
                continue
            seen_labels.add(labels)
            contrast_stream = self._sample_contrasts(canvas.graph, edits, balancer, rng)
            contrasts = list(islice(contrast_stream, self.config.max_questions_per_edit))
            if not contrasts:
                continue
            if self._validator and not self._validator.is_valid(canvas.image, edited_canvas.image, edits):
                self.rejected_edit_count += 1
                continue
            edited_image = ImageInput.from_pil(edited_canvas.image, lossless=False)
            for original_result, edited_result in contrasts:
                template_seed = rng.random()  # shared, so that both sides have the same wording
                pair = Pair(
                    original=_create_example(original_result, original_image, template_seed),
                    counterfactual=_create_example(edited_result, edited_image, template_seed),
                    edits=labels,
                    source=f"{self.source_name}/{image.name}",
                    source_image=digest,
                    model_labelled=image.model_labelled,
                    split=split,
                    graph_size=canvas.graph.size,
                )
                yield pair, (original_image, edited_image)

    def _sample_edits(self, rules: EditRules, attempt: int) -> tuple[Canvas, list[GraphEdit]]:
        """Apply the rules round-robin by `attempt`, and sometimes compose a second rule with the first."""
        canvas = rules.canvas
        rng = rules.rng
        selected_rules = [EDIT_RULES[attempt % len(EDIT_RULES)]]
        if rng.random() < SECOND_EDIT_PROBABILITY:
            selected_rules.append(rng.choice(EDIT_RULES))
        edits: list[GraphEdit] = []
        for rule in selected_rules:
            edit = rule(rules.with_edits(canvas, edits))
            edited_canvas = self._render_edit(canvas, edit, rng) if edit else None
            if edit is None or edited_canvas is None:
                break
            canvas = edited_canvas
            edits.append(edit)
        return canvas, edits

    def _render_edit(self, canvas: Canvas, edit: GraphEdit, rng: random.Random) -> Canvas | None:
        for operation in edit.operations:
            edited_canvas = self._editor.apply_operation(canvas, operation, rng.getrandbits(32))
            if edited_canvas is None:
                return None
            canvas = edited_canvas
        return replace(canvas, graph=edit.graph)

    def _sample_contrasts(
        self, graph: SceneGraph, edits: list[GraphEdit], balancer: AnswerBalancer, rng: random.Random
    ) -> Iterator[tuple[ProgramResult, ProgramResult]]:
        """For each question type, yield the results of a program that `graph` and its edit answer differently."""
        edited_graph = edits[-1].graph
        occluded_ids = set().union(*(edit.find_occluded_ids() for edit in edits))
        samplers = [
            sampler for edit in edits for sampler in self._create_samplers(graph, edited_graph, edit, occluded_ids, rng)
        ]
        skill_counts: Counter[str] = Counter()
        for sample_program in rng.sample(list(SAMPLERS_BY_QUESTION_TYPE.values()), len(SAMPLERS_BY_QUESTION_TYPE)):
            programs = [sample_program(rng.choice(samplers)) for _ in range(SAMPLES_PER_QUESTION_TYPE)]
            for program in dict.fromkeys(programs):
                # Every edit changes what exists, so existence questions have a lower quota.
                skill = "existence" if "Exist" in get_function_names(program) else classify_skill(program)
                if skill_counts[skill] >= self.config.max_questions_per_edit / (4 if skill == "existence" else 2):
                    break
                original_result = execute_if_answerable(program, graph, occluded_ids)
                if original_result is None:
                    continue
                edited_result = execute_if_answerable(program, edited_graph, occluded_ids)
                if edited_result is None:
                    edited_result = execute_if_answerable(_rename_classes(program, edits), edited_graph, occluded_ids)
                if edited_result is None or _are_equivalent_answers(original_result.answer, edited_result.answer):
                    continue
                if balancer.try_add_transition(original_result.answer, edited_result.answer):
                    skill_counts[skill] += 1
                    yield original_result, edited_result
                    break

    def _create_samplers(
        self, graph: SceneGraph, edited_graph: SceneGraph, edit: GraphEdit, occluded_ids: set[str], rng: random.Random
    ) -> Iterator[ProgramSampler]:
        absent_classes = self._find_absent_classes(graph, edited_graph)
        sides = [(graph, edit.old_entity, edit.new_entity), (edited_graph, edit.new_entity, edit.old_entity)]
        for side_graph, subject, counterpart in sides:
            if subject is None:
                continue
            anchors = [
                entity
                for entity in side_graph.entities
                if is_referable(entity, occluded_ids) and _is_valid_anchor(entity, subject, side_graph)
            ]
            yield ProgramSampler(side_graph, subject, anchors or [subject], rng, counterpart, absent_classes)

    def _find_absent_classes(self, graph: SceneGraph, edited_graph: SceneGraph) -> list[str]:
        entities = (*graph.entities, *edited_graph.entities)
        # An incomplete graph proves absence only for categories that an annotator would not overlook.
        absent_categories = {"animal", "vehicle", "appliance"} - {get_category(entity.name) for entity in entities}
        return [
            name
            for name in self._instance_bank.class_names
            if not any(are_compatible_nouns(name, entity.name) for entity in entities)
            if graph.complete or get_category(name) in absent_categories
        ]


def _are_equivalent_answers(first: str, second: str) -> bool:
    """Synonyms ("sofa", "couch") and hypernyms ("man", "person") count as the same answer."""
    if is_kind_of(first, "person") and is_kind_of(second, "person"):  # a player may also be a man
        return True
    are_nouns = get_category(first) or get_category(second)
    return are_compatible_nouns(first, second) if are_nouns else first == second


def _is_valid_anchor(entity: Entity, subject: Entity, graph: SceneGraph) -> bool:
    """Return whether a question may locate `subject` relative to `entity`."""
    if are_compatible_nouns(entity.name, subject.name) or not (is_object(entity) and is_movable(entity, graph)):
        return False
    if graph.complete:
        return True
    # An incomplete graph often lists one object twice, for example as "bicycle" and as "motorcycle".
    may_be_duplicate = get_category(entity.name) == get_category(subject.name)
    return not may_be_duplicate and get_box(entity).area >= 0.03 and bool(entity.attributes)


def _rename_classes(program: Program, edits: list[GraphEdit]) -> Program:
    """Return `program` with the class names that `edits` replaced."""
    new_names = {edit.old_entity.name: edit.new_entity.name for edit in edits if edit.old_entity and edit.new_entity}
    return tuple(
        step.model_copy(update={"args": tuple(new_names.get(argument, argument) for argument in step.args)})
        for step in program
    )


def _create_example(result: ProgramResult, image: ImageInput, template_seed: float) -> Example:
    return Example(
        image=image.digest,
        question=generate_question(result.program, random.Random(template_seed)),
        program=result.program,
        knowledge=result.knowledge,
        answer=result.answer,
    )
