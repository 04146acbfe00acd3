"""Training examples from CoBRa's question generator, applied to random scene graphs."""

import random

from counterlens.images.boxes import Box
from counterlens.programs.scene_graph import Entity, SceneGraph, Triple
from counterlens.synthesis.questions.sampler import SAMPLERS_BY_QUESTION_TYPE, ProgramSampler
from counterlens.synthesis.questions.templates import generate_question
from counterlens.training.dataset import TrainingExample, create_example
from counterlens.training.vocabulary import Vocabulary

_FACT_RELATIONS = ("is used for", "has", "eats", "lives in", "grows on", "is made from", "is found in", "needs")


def sample_scene_example(vocabulary: Vocabulary, rng: random.Random) -> TrainingExample:
    """Return a question about a random scene over `vocabulary`. It need not be answerable: only its program is used."""
    entities = [_sample_entity(str(index), vocabulary, rng) for index in range(3)]
    subject, *others = entities
    edges = [rng.sample([subject.id, other.id], 2) for other in others]
    graph = SceneGraph(
        entities=tuple(entities),
        relations=tuple(Triple(source, rng.choice(vocabulary.relations), target) for source, target in edges),
        facts=(Triple(subject.name, rng.choice(_FACT_RELATIONS), "something"),),
        complete=True,
    )
    sample_program = rng.choice(list(SAMPLERS_BY_QUESTION_TYPE.values()))
    program = sample_program(ProgramSampler(graph, subject, others, rng))
    return create_example(generate_question(program, rng), program)


def _sample_entity(entity_id: str, vocabulary: Vocabulary, rng: random.Random) -> Entity:
    left = rng.uniform(0, 0.8)
    top = rng.uniform(0, 0.8)
    attributes = rng.choice(vocabulary.values["color"]), vocabulary.sample_value(rng)
    box = Box(left, top, left + 0.2, top + 0.2)
    return Entity(id=entity_id, name=vocabulary.sample_noun(rng), attributes=attributes, box=box)
