"""The parts of the pipeline that run a model: the diffusion editor, the validators and the labeler."""

import random
import shutil
from dataclasses import replace

import numpy as np
import pytest
import torch
import transformers as hf
from PIL import Image

from counterlens.decoders.backends.native import load_native_backend
from counterlens.images.boxes import Box
from counterlens.programs.scene_graph import Entity, SceneGraph, Triple
from counterlens.retrieval.store import PairStore
from counterlens.synthesis.annotation.labeling import ground_scene_graph
from counterlens.synthesis.editing.canvas import open_canvas
from counterlens.synthesis.editing.diffusion import DiffusionEditor
from counterlens.synthesis.editing.editors import Erase, PixelEditor, Recolor, dilate_mask
from counterlens.synthesis.editing.instance_bank import InstanceBank
from counterlens.synthesis.editing.rules import EditRules, GraphEdit
from counterlens.synthesis.editing.validator import ClipScorer, EditValidator, VqaScorer
from counterlens.synthesis.job import BuildJob, ModelConfig
from counterlens.synthesis.starter import draw_scene

TINY_CONFIG = {"hidden_size": 32, "intermediate_size": 32, "num_hidden_layers": 1, "num_attention_heads": 2}
CANVAS = open_canvas(draw_scene(0))


def create_clip_tokenizer():
    letters = [letter + suffix for letter in "abcdefghijklmnopqrstuvwxyz" for suffix in ("", "</w>")]
    vocabulary = {token: index for index, token in enumerate(["<|startoftext|>", "<|endoftext|>", *letters])}
    return hf.CLIPTokenizer(vocab=vocabulary, merges=[], model_max_length=77)


def test_diffusion_editor_changes_only_the_masked_region(tmp_path):
    import diffusers

    torch.manual_seed(0)
    block_config = {"block_out_channels": (8, 8), "norm_num_groups": 4, "layers_per_block": 1}
    diffusers.StableDiffusionInpaintPipeline(
        unet=diffusers.UNet2DConditionModel(
            sample_size=8,
            in_channels=9,
            cross_attention_dim=32,
            down_block_types=("DownBlock2D", "CrossAttnDownBlock2D"),
            up_block_types=("CrossAttnUpBlock2D", "UpBlock2D"),
            **block_config,
        ),
        vae=diffusers.AutoencoderKL(
            down_block_types=("DownEncoderBlock2D",) * 2, up_block_types=("UpDecoderBlock2D",) * 2, **block_config
        ),
        text_encoder=hf.CLIPTextModel(hf.CLIPTextConfig(vocab_size=54, bos_token_id=0, eos_token_id=1, **TINY_CONFIG)),
        tokenizer=create_clip_tokenizer(),
        scheduler=diffusers.DDIMScheduler(steps_offset=1, clip_sample=False),
        safety_checker=None,
        feature_extractor=None,
        requires_safety_checker=False,
    ).save_pretrained(tmp_path)
    editor = DiffusionEditor(str(tmp_path), "cpu", num_inference_steps=2)
    entity = CANVAS.graph.entities[0]
    operations = Erase(entity), Erase(entity), Recolor(entity, "pink")
    erased, erased_again, recolored = (
        np.asarray(editor.apply_operation(CANVAS, operation, 1).image) for operation in operations
    )
    changed_pixels = (erased != np.asarray(CANVAS.image)).any(-1)
    mask = np.asarray(dilate_mask(CANVAS.get_covering_mask(entity))) > 0
    assert changed_pixels[mask].mean() > 0.9
    assert not changed_pixels[~mask].any()
    assert (erased == erased_again).all()
    assert (erased != recolored).any()


def test_clip_scorer_returns_the_model_similarity_logit(tmp_path):
    torch.manual_seed(0)
    text_config = {"vocab_size": 54, "bos_token_id": 0, "eos_token_id": 1, **TINY_CONFIG}
    model = hf.CLIPModel(hf.CLIPConfig(text_config=text_config, vision_config=TINY_CONFIG)).eval()
    processor = hf.CLIPProcessor(hf.CLIPImageProcessor(), create_clip_tokenizer())
    model.save_pretrained(tmp_path)
    processor.save_pretrained(tmp_path)
    expected = model(**processor(text=["a photo of a star"], images=[CANVAS.image], return_tensors="pt"))
    score = ClipScorer(str(tmp_path)).score_description(CANVAS.image, "a star")
    assert score == pytest.approx(expected.logits_per_image.item(), abs=1e-4)


def test_validator_accepts_an_improbable_edit_and_rejects_an_unrendered_one():
    class BiasedScorer:
        """Detects blue, but has a strong prior against it."""

        def score_description(self, image, description):
            return 5 * (np.asarray(image)[..., 2] > 200).mean() - 100

    banana = Entity(id="1", name="banana", attributes=("yellow",), box=Box(0.2, 0.2, 0.8, 0.8))
    edit = GraphEdit("", SceneGraph(), (Recolor(banana, "blue"),), banana, banana)
    yellow, blue = (Image.new("RGB", (32, 32), color) for color in ("yellow", "blue"))
    assert EditValidator(BiasedScorer()).is_valid(yellow, blue, [edit])
    assert not EditValidator(BiasedScorer()).is_valid(yellow, yellow, [edit])


def test_vqa_scorer_distinguishes_the_correct_recoloring(real_model):
    edit = EditRules(CANVAS, random.Random(0), InstanceBank([]), "train", {}).replace_property()
    operation = edit.operations[0]
    validator = EditValidator(VqaScorer(load_native_backend(real_model)))
    wrong_operation = replace(operation, color="green" if operation.color != "green" else "red")
    correct_image = PixelEditor().apply_operation(CANVAS, operation, 0).image
    wrong_image = PixelEditor().apply_operation(CANVAS, wrong_operation, 0).image
    assert validator.is_valid(CANVAS.image, correct_image, [edit])
    assert not validator.is_valid(CANVAS.image, wrong_image, [edit])


def test_grounding_keeps_only_detected_entities():
    detections = [Entity(id=str(index), name=name) for index, name in enumerate(["person", "couch", "cat", "cat"])]
    names = {"a": "girl", "b": "sofa", "c": "cat", "d": "unicorn"}
    generated_graph = SceneGraph(
        entities=tuple(Entity(id=key, name=name, attributes=("small", "has none")) for key, name in names.items()),
        relations=(Triple("a", "on", "b"), Triple("c", "on", "b"), Triple("d", "near", "a")),
    )
    graph = ground_scene_graph(generated_graph, detections)
    assert [str(entity) for entity in graph.entities] == ["small girl", "small sofa", "cat", "cat"]
    assert graph.relations == (Triple("0", "on", "1"),)


def test_unlabeled_directory_builds_a_model_labeled_store(data_directory, tiny_smolvlm, tmp_path):
    directory = tmp_path / "holiday"
    directory.mkdir()
    for path in sorted((data_directory / "coco-panoptic" / "val2017").iterdir())[:2]:
        shutil.copy(path, directory)
    (directory / "broken.jpg").write_text("not a photograph")
    report = BuildJob(directory, models=ModelConfig(model=tiny_smolvlm, validator="none"), edits_per_image=12).run(
        tmp_path / "store"
    )
    assert report.added_count > 3
    assert ["broken.jpg" in error for error in report.errors] == [True]
    assert all(pair.model_labelled and pair.source.startswith("holiday/") for pair in PairStore(tmp_path / "store"))
