"""Scene graphs for unlabeled images: a detector finds the entities, and a model adds attributes and relations."""

import hashlib
from collections import Counter
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass
from functools import partial
from pathlib import Path

from counterlens.agents.prompts import PromptTemplates
from counterlens.datasets.photos import AnnotatedImage
from counterlens.decoders.base import TextGenerator
from counterlens.decoders.messages import create_user_prompt
from counterlens.decoders.types import SamplingParams
from counterlens.errors import InputError
from counterlens.execution.tools.detr import Detr
from counterlens.images.boxes import Box
from counterlens.images.loading import ImageInput
from counterlens.programs.ontology import are_compatible_nouns, get_attribute_type, is_kind_of
from counterlens.programs.scene_graph import Entity, SceneGraph, Triple
from counterlens.programs.scene_json import SCENE_GRAPH_SCHEMA, parse_scene_graph
from counterlens.runtime.caches import MIB, DiskCache
from counterlens.runtime.compute_thread import run_on_compute_thread
from counterlens.runtime.jobs import run_jobs
from counterlens.synthesis.annotation.knowledge import extract_caption_facts

MIN_DETECTION_SCORE = 0.6
MIN_COUNTABLE_SCORE = 0.9

_graph_cache = DiskCache("graphs", 256 * MIB)  # a resumed build labels no image twice


@dataclass(frozen=True)
class ImageLabeler:
    """Creates scene graphs with `detector` and `model`. `model_names` identifies both in the cache key."""

    detector: Detr
    model: TextGenerator
    model_names: str

    def label_files(
        self, directory: Path, paths: Sequence[Path], captions: Mapping[Path, str]
    ) -> Iterator[AnnotatedImage | InputError]:
        """Yield an annotated image or an error for each of `paths`, in order of completion.

        Args:
            directory: The images are named relative to it.
            paths: The image files.
            captions: The caption of each path that has one.
        """

        def label_file(path: Path) -> AnnotatedImage | InputError:
            try:
                graph = self.create_scene_graph(ImageInput.read(path), captions.get(path, ""))
            except InputError as error:
                return error
            name = path.relative_to(directory).as_posix()
            return AnnotatedImage(name, graph, partial(ImageInput.read, path), model_labelled=True)

        jobs = [(str(path), path) for path in paths]
        return (result for _, result in run_jobs(jobs, label_file, done=(), workers=8))

    def create_scene_graph(self, image: ImageInput, caption: str) -> SceneGraph:
        """Return the scene graph of `image`, with the facts that `caption` states."""
        key = hashlib.sha256(f"2 {self.model_names} {image.digest} {caption}".encode()).hexdigest()
        if cached_path := _graph_cache.get(key):
            return SceneGraph.model_validate_json(cached_path.read_bytes())
        detections = self._detect_entities(image)
        graph = SceneGraph()
        if detections:
            graph = ground_scene_graph(self._generate_scene_graph(image, detections, caption), detections)
        graph = graph.model_copy(update={"facts": tuple(extract_caption_facts(caption, graph))})
        _graph_cache.put(key, graph.model_dump_json().encode())
        return graph

    def _detect_entities(self, image: ImageInput) -> list[Entity]:
        """An entity with a low score is not countable, so no question depends on it."""
        pixel_values = self.detector.preprocess(image)
        detections = run_on_compute_thread(partial(self.detector.detect_objects, pixel_values, MIN_DETECTION_SCORE))
        return [
            Entity(
                id=str(index),
                name=detection.phrase.lower(),
                box=Box(*(round(edge, 4) for edge in detection.box)),
                is_countable=detection.probability >= MIN_COUNTABLE_SCORE,
            )
            for index, detection in enumerate(detections)
        ]

    def _generate_scene_graph(self, image: ImageInput, detections: Sequence[Entity], caption: str) -> SceneGraph:
        names = ", ".join(dict.fromkeys(detection.name for detection in detections))
        prompt = create_user_prompt(image, PromptTemplates().fill("label", names=names, caption=caption[:1000]))
        return parse_scene_graph(self.model.generate(prompt, SamplingParams(160, schema=SCENE_GRAPH_SCHEMA)).text)


def ground_scene_graph(generated_graph: SceneGraph, detections: Sequence[Entity]) -> SceneGraph:
    """Return a graph of `detections`, with the attributes and relations of `generated_graph` that match one-to-one."""
    detection_ids = _match_entities(generated_graph.entities, detections)
    matches = {detection_ids[entity.id]: entity for entity in generated_graph.entities if entity.id in detection_ids}
    entities = tuple(
        _merge_entities(detection, matches[detection.id]) if detection.id in matches else detection
        for detection in detections
    )
    relations = tuple(
        Triple(detection_ids[subject_id], relation, detection_ids[object_id])
        for subject_id, relation, object_id in generated_graph.relations
        if subject_id != object_id and subject_id in detection_ids and object_id in detection_ids
    )
    return SceneGraph(entities=entities, relations=relations, complete=True)


def _match_entities(generated_entities: Sequence[Entity], detections: Sequence[Entity]) -> dict[str, str]:
    """Map the id of each generated entity to the id of its detection, where the match is unique both ways."""
    detection_ids = {}
    for entity in generated_entities:
        candidates = [detection for detection in detections if are_compatible_nouns(detection.name, entity.name)]
        if len(candidates) == 1:
            detection_ids[entity.id] = candidates[0].id
    match_counts = Counter(detection_ids.values())
    return {
        entity_id: detection_id for entity_id, detection_id in detection_ids.items() if match_counts[detection_id] == 1
    }


def _merge_entities(detection: Entity, generated_entity: Entity) -> Entity:
    is_hyponym = is_kind_of(generated_entity.name, detection.name) and " " not in generated_entity.name
    name = generated_entity.name if is_hyponym else detection.name  # "girl" replaces "person"
    attributes = tuple(filter(get_attribute_type, generated_entity.attributes))
    return detection.model_copy(update={"name": name, "attributes": attributes})
