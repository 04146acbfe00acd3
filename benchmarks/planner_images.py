"""Whether image features help to predict a question's functions.

    python -m benchmarks.planner_images DATA

Linear probes read the planner's frozen word vectors, DINOv2's features of the photograph, or both. They are
cross-validated by photograph on the questions of gqa-val that come with one.
"""

import argparse
from collections import Counter
from pathlib import Path

import numpy as np
import torch
from sklearn.linear_model import LogisticRegression
from sklearn.model_selection import GroupKFold, cross_val_predict
from sklearn.preprocessing import StandardScaler
from transformers import AutoImageProcessor, AutoModel

from counterlens.agents.planner.encoder import get_word_encoder
from counterlens.agents.planner.tokenization import split_words
from counterlens.datasets.gqa import get_function_name
from counterlens.datasets.tables import read_json
from counterlens.runtime.hub import load_pretrained

VISION_MODEL = "facebook/dinov2-small"
IMAGE_WEIGHTS = (0.1, 0.3, 1.0)  # of the image's features beside the question's


@torch.inference_mode()
def extract_image_features(paths):
    processor = load_pretrained(AutoImageProcessor.from_pretrained, VISION_MODEL)
    model = load_pretrained(AutoModel.from_pretrained, VISION_MODEL)
    features = {path: model(**processor(str(path), return_tensors="pt")).pooler_output[0] for path in set(paths)}
    return torch.stack([features[path] for path in paths]).numpy()


def extract_question_features(questions):
    vectors, padding_mask = get_word_encoder()([split_words(question) for question in questions])
    return (vectors.sum(1) / (~padding_mask).sum(1, keepdim=True)).numpy()


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("data", type=Path)
    directory = parser.parse_args().data / "gqa-val"
    rows = list(read_json(directory / "scene_questions.json").values())
    labels = np.array([" ".join(map(get_function_name, row["operations"])) for row in rows])
    image_ids = [row["imageId"] for row in rows]
    text_features = StandardScaler().fit_transform(extract_question_features([row["question"] for row in rows]))
    image_features = StandardScaler().fit_transform(
        extract_image_features([directory / "images" / f"{image_id}.jpg" for image_id in image_ids])
    )
    inputs = {"image": image_features, "question": text_features}
    inputs |= {
        f"question and image × {weight}": np.hstack([text_features, weight * image_features])
        for weight in IMAGE_WEIGHTS
    }
    print(f"{len(rows)} questions; most frequent sequence {100 * max(Counter(labels).values()) / len(rows):.1f}")
    for name, features in inputs.items():
        predictions = cross_val_predict(
            LogisticRegression(max_iter=500), features, labels, groups=image_ids, cv=GroupKFold(5)
        )
        print(f"{name:<26} {100 * (predictions == labels).mean():.1f}")


if __name__ == "__main__":
    main()
