"""Synthetic scenes, saved in each annotation format that a store can be built from."""

import json

import numpy as np
import pytest
from PIL import Image

from counterlens.synthesis.starter import draw_scene

SCENE_COUNT = 12
IMAGE_SIZE = 256


@pytest.fixture(scope="session")
def annotation_directory(tmp_path_factory):
    """A directory with the same scenes in the GQA, Visual Genome, COCO panoptic and COCO instances formats."""
    directory = tmp_path_factory.mktemp("sources")
    (directory / "images").mkdir()
    (directory / "panoptic_val").mkdir()
    gqa_graphs = {}
    visual_genome_graphs = []
    coco_images = []
    panoptic_annotations = []
    instance_annotations = []
    for image_id in range(SCENE_COUNT):
        scene = draw_scene(image_id)
        scene.load_image().decode().save(directory / "images" / f"{image_id}.jpg", quality=95)
        objects = {}
        segments = []
        segment_map = np.zeros((IMAGE_SIZE, IMAGE_SIZE, 3), np.uint8)
        for object_id, entity in enumerate(scene.graph.entities, 1):
            left, top, right, bottom = entity.box.to_pixels((IMAGE_SIZE, IMAGE_SIZE))
            box = {"x": left, "y": top, "w": right - left, "h": bottom - top}
            objects[object_id] = {"name": entity.name, "attributes": entity.attributes, "relations": [], **box}
            segment_map[scene.load_masks()[entity.id], 0] = object_id
            segments.append({"id": object_id, "category_id": entity.name, "bbox": list(box.values())})
            polygon = [left, top, right, top, right, bottom, left, bottom]
            instance_annotations.append(segments[-1] | {"image_id": image_id, "segmentation": [polygon]})
        Image.fromarray(segment_map).save(directory / "panoptic_val" / f"{image_id}.png")
        size_fields = {"width": IMAGE_SIZE, "height": IMAGE_SIZE}
        gqa_graphs[image_id] = size_fields | {"objects": objects}
        object_list = [
            fields | {"object_id": object_id, "names": [fields["name"]]} for object_id, fields in objects.items()
        ]
        visual_genome_graphs.append({"image_id": image_id, "objects": object_list, "relationships": []})
        coco_images.append({"id": image_id, "file_name": f"{image_id}.jpg"} | size_fields)
        panoptic_annotations.append({"image_id": image_id, "file_name": f"{image_id}.png", "segments_info": segments})
    category_names = {annotation["category_id"] for annotation in instance_annotations}
    coco_fields = {"images": coco_images, "categories": [{"id": name, "name": name} for name in category_names]}
    documents = {
        "val_sceneGraphs": gqa_graphs,
        "scene_graphs": visual_genome_graphs,
        "panoptic_val": coco_fields | {"annotations": panoptic_annotations},
        "instances_val": coco_fields | {"annotations": instance_annotations},
    }
    for name, document in documents.items():
        (directory / f"{name}.json").write_text(json.dumps(document))
    return directory
