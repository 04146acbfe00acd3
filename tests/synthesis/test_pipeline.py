import random
from collections import Counter

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from counterlens.errors import InputError, SetupError
from counterlens.images.colors import COLOR_RGB
from counterlens.programs.scene_graph import Entity, SceneGraph, Triple
from counterlens.programs.schema import SIGNATURES, TEXT_FUNCTIONS, get_function_names
from counterlens.retrieval.store import PairStore
from counterlens.synthesis.annotation.knowledge import extract_caption_facts
from counterlens.synthesis.editing.canvas import create_box_mask, open_canvas
from counterlens.synthesis.editing.editors import Insert, PixelEditor
from counterlens.synthesis.editing.instance_bank import InstanceBank
from counterlens.synthesis.editing.rules import EDIT_RULES, EditRules
from counterlens.synthesis.job import BuildJob
from counterlens.synthesis.pipeline import PairGenerator, SynthesisConfig
from counterlens.synthesis.starter import draw_scene, load_starter_store
from counterlens.synthesis.statistics import compute_statistics

SCENES = [draw_scene(seed) for seed in range(12)]
INSTANCE_BANK = InstanceBank(SCENES)

SKILLS = ("identification", "comparison", "classification", "description", "arithmetic")


def test_starter_store_covers_every_function_skill_and_rule():
    statistics = compute_statistics(pair for pair in load_starter_store() if pair.split == "train")
    assert set(statistics["functions"]) == set(SIGNATURES) - TEXT_FUNCTIONS
    assert set(statistics["skills"]) == set(SKILLS)
    assert len(statistics["edit_rules"]) == len(EDIT_RULES)


def test_pair_sides_share_functions_and_have_different_balanced_answers():
    pairs = list(load_starter_store())
    for pair in pairs:
        original, counterfactual = pair.sides.values()
        assert get_function_names(original.program) == get_function_names(counterfactual.program)
        assert (original.answer != counterfactual.answer) and (original.image != counterfactual.image)
    answer_counts = Counter(pair.counterfactual.answer for pair in pairs)
    assert 0.4 < answer_counts["yes"] / (answer_counts["yes"] + answer_counts["no"]) < 0.6


@settings(max_examples=80)
@given(st.sampled_from(SCENES), st.sampled_from(EDIT_RULES), st.integers(0, 999))
def test_edited_pixels_match_the_edited_graph(scene, rule, seed):
    canvas = open_canvas(scene)
    edit = rule(EditRules(canvas, random.Random(seed), INSTANCE_BANK, "train", {}))
    if edit is None:
        return
    for operation in edit.operations:
        canvas = PixelEditor().apply_operation(canvas, operation, seed)
    pixels = np.asarray(canvas.image, dtype=int)
    background_mask = np.ones((256, 256), bool)
    for entity in edit.graph.entities:
        background_mask &= ~create_box_mask(entity.box.expand(0.1), (256, 256))
        if entity.id not in edit.find_occluded_ids():
            x, y = (int(256 * coordinate) for coordinate in entity.box.center)
            assert np.abs(pixels[y, x] - COLOR_RGB[entity.get_values("color")[0]]).max() < 30
    assert (
        pixels[background_mask].min(-1) < 180
    ).mean() < 0.005  # a neighbor may tint the border of an inpainted region


def test_edits_that_the_editor_cannot_render_are_dropped():
    class EditorWithoutInsert(PixelEditor):
        def apply_operation(self, canvas, operation, seed):
            return None if isinstance(operation, Insert) else super().apply_operation(canvas, operation, seed)

    generator = PairGenerator("shapes", SCENES, SynthesisConfig(edits_per_image=12), EditorWithoutInsert())
    rules = compute_statistics(pair for scene in SCENES[:3] for pair, _ in generator.generate_pairs(scene))[
        "edit_rules"
    ]
    assert set(rules) == {"removeEntity", "replaceProperty", "changeRelationship"}


@pytest.mark.parametrize("name", ["val_sceneGraphs", "scene_graphs", "panoptic_val", "instances_val"])
def test_build_reads_each_annotation_format(name, annotation_directory, tmp_path):
    report = BuildJob(annotation_directory / f"{name}.json", max_pairs=40).run(tmp_path)
    statistics = compute_statistics(PairStore(tmp_path))
    assert (report.added_count, report.errors, statistics["sources"], statistics["model_labelled"]) == (
        40,
        [],
        {name: 40},
        0,
    )


def test_resuming_with_other_settings_raises(annotation_directory, tmp_path):
    BuildJob(annotation_directory / "panoptic_val.json", max_pairs=3).run(tmp_path)
    with pytest.raises(SetupError, match="was begun with"):
        BuildJob(annotation_directory / "panoptic_val.json", seed=1).run(tmp_path)


def test_missing_images_are_skipped_and_reported(annotation_directory, tmp_path):
    (tmp_path / "partial").mkdir()
    (tmp_path / "partial" / "3.jpg").symlink_to(annotation_directory / "images" / "3.jpg")
    report = BuildJob(annotation_directory / "val_sceneGraphs.json", tmp_path / "partial", edits_per_image=6).run(
        tmp_path / "store"
    )
    assert report.added_count > 0
    assert len(report.errors) == 11


def test_ambiguous_or_unknown_source_raises(annotation_directory, tmp_path):
    (tmp_path / "other.json").write_text('{"a": 1}')
    for source, expected_message in [
        (annotation_directory, "name the one"),
        (tmp_path / "other.json", "not GQA"),
        (tmp_path, "no photographs"),
    ]:
        with pytest.raises(InputError, match=expected_message):
            BuildJob(source, annotation_directory / "images").run(tmp_path / "store")
    assert not (tmp_path / "store").exists()


def test_triples_generate_lookup_questions(annotation_directory, tmp_path):
    use_by_class = {"circle": "wheels", "square": "tiles", "triangle": "roofs", "hexagon": "nuts", "star": "awards"}
    rows = "".join(f"{name.title()}s;Is used for;{use}\n" for name, use in use_by_class.items())
    (tmp_path / "facts.csv").write_text(f"Subject;Relation;Object\n{rows}")
    BuildJob(annotation_directory / "panoptic_val.json", triples_path=tmp_path / "facts.csv", max_pairs=300).run(
        tmp_path / "store"
    )
    examples = [pair.original for pair in PairStore(tmp_path / "store")]
    answers = {example.answer for example in examples if example.program[-1].function == "Lookup"}
    assert answers
    assert answers <= set(use_by_class.values())


def test_caption_facts_are_limited_to_classes_in_the_graph():
    graph = SceneGraph(entities=(Entity(id="1", name="zebra"),))
    facts = extract_caption_facts("At dawn. Zebras live in herds; lions eat meat. The zebra eats dry grass", graph)
    assert facts == [Triple("zebra", "lives in", "herds"), Triple("zebra", "eats", "dry grass")]
