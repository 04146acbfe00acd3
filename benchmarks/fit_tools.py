"""Fits the visual tools' constants on GQA's validation annotations, and writes them into the package.

    python -m benchmarks.fit_tools DATA/gqa-val TUNING_DIRECTORY/questions.jsonl [--only color detector ...]

Each stage uses the constants of the stages before it. Accuracies are cross-validated, with folds grouped by image.
"""

import argparse
import json
import random
from collections import defaultdict
from concurrent.futures import ThreadPoolExecutor
from functools import cached_property
from itertools import product
from pathlib import Path

import numpy as np
from PIL import Image
from sklearn.linear_model import LogisticRegression
from sklearn.metrics import roc_auc_score
from sklearn.model_selection import GroupKFold, cross_val_predict

from benchmarks.tuning_set import get_absent_names, select_images
from counterlens import GraphContext
from counterlens.agents.candidates import CandidateSet, QuestionType, get_value_key
from counterlens.agents.planner.question_plan import plan_question
from counterlens.agents.prediction import Predictor
from counterlens.agents.question_context import QuestionContext
from counterlens.datasets.sources import read_annotated_images
from counterlens.evaluation.fitting import fit_softmax_weights
from counterlens.execution.interpreter import run_program
from counterlens.execution.tools import calibration
from counterlens.execution.tools.calibration import TOOL_CALIBRATION
from counterlens.execution.tools.color import COLOR_NAMES, COLOR_PROTOTYPES, compute_color_features, get_base_colors
from counterlens.execution.visual_backend import VisualBackend
from counterlens.images.boxes import Box
from counterlens.images.loading import ImageInput
from counterlens.programs.inflection import singularize
from counterlens.programs.ontology import are_compatible_nouns
from counterlens.programs.schema import SCENE, get_entity_names

FALSE_REJECTION_RATE = 0.01  # of the objects that the questions presuppose
SWATCHES_PER_COLOR = 20
PRESENCE_QUESTIONS_PER_IMAGE = 3  # of present classes, and as many of absent ones


class ToolFitter:
    def __init__(self, directory, questions_path):
        self.directory = directory
        self.images, _ = select_images(directory)
        self.context = GraphContext()
        self.rows = [json.loads(line) for line in questions_path.read_text().splitlines()]
        for row in self.rows:
            row["image"] = questions_path.parent / row["image"]
        self.rows.sort(key=lambda row: row["image"])

    def create_backend(self, image):
        return VisualBackend([image], self.context.get_detector(), self.context.get_question_tool())

    @cached_property
    def planned_rows(self):
        plans = [(row, plan_question(self.context.get_planner(), row["question"])) for row in self.rows]
        return [(row, plan.program) for row, plan in plans if not plan.skip_reason]

    def fit_color(self):
        """A linear layer from color shares to the name that GQA's annotators gave. Classes are weighted alike."""
        samples = []
        for image in read_annotated_images(self.directory / "val_sceneGraphs.json"):
            pixels = image.load_image().decode()
            for entity in image.graph.entities:
                colors = get_base_colors(" ".join(entity.get_values("color")))
                if len(colors) == 1:
                    samples.append(
                        (compute_color_features(pixels, entity.box), COLOR_NAMES.index(colors[0]), image.name)
                    )
        features, labels, groups = map(np.array, zip(*samples, strict=True))
        class_weights = dict(enumerate((len(labels) / len(COLOR_NAMES) / np.bincount(labels)) ** 0.7))
        model = LogisticRegression(class_weight=class_weights, max_iter=1000)
        # Annotators rarely say tan, gold or silver. Flat swatches keep a pure color under its own name.
        swatches = [
            (Image.new("RGB", (8, 8), COLOR_PROTOTYPES[name][index % len(COLOR_PROTOTYPES[name])]), label)
            for label, name in enumerate(COLOR_NAMES)
            for index in range(SWATCHES_PER_COLOR)
        ]
        swatch_features = np.array([compute_color_features(swatch, Box(0, 0, 1, 1)) for swatch, _ in swatches])
        swatch_labels = np.array([label for _, label in swatches])
        is_correct = np.zeros(len(labels), bool)
        for training, test in GroupKFold(5).split(features, groups=groups):
            model.fit(
                np.vstack([features[training], swatch_features]), np.concatenate([labels[training], swatch_labels])
            )
            is_correct[test] = model.predict(features[test]) == labels[test]
        recalls = {name: round(is_correct[labels == index].mean(), 2).item() for index, name in enumerate(COLOR_NAMES)}
        print(f"color: {is_correct.mean():.1%} of {len(labels)} annotated boxes; recall {recalls}")
        model.fit(np.vstack([features, swatch_features]), np.concatenate([labels, swatch_labels]))
        TOOL_CALIBRATION["color"] = {
            "weights": model.coef_.round(2).tolist(),
            "bias": model.intercept_.round(2).tolist(),
        }

    def fit_detector(self):
        """For each kind of region, the probability that a phrase's best region is an annotated instance of it."""
        rng = random.Random(0)
        samples = defaultdict(list)
        for image in self.images:
            present_names = sorted({singularize(entity.name) for entity in image.graph.entities})
            absent_names = get_absent_names(image, self.images)
            phrases = present_names + rng.sample(absent_names, min(len(present_names), len(absent_names)))
            for phrase, groups in self.context.get_detector().score_regions(image.load_image(), phrases).items():
                instances = [entity.box for entity in image.graph.entities if are_compatible_nouns(entity.name, phrase)]
                regions = next(regions for regions in groups if len(regions.boxes))
                best_index = regions.features.sum(1).argmax()
                box = Box(*regions.boxes[best_index].tolist())
                is_correct = any(box.compute_iou(each) > 0.3 or box.compute_coverage(each) > 0.8 for each in instances)
                samples[regions.kind].append((regions.features[best_index].numpy(), is_correct, image.name))
        for kind, kind_samples in samples.items():
            TOOL_CALIBRATION["detector"][kind] = fit_logistic(f"detector, {kind}", kind_samples)

    def fit_presence(self):
        """Whether a class is in the image, from the detector and the model. Then the threshold for a false premise."""
        rng = random.Random(0)
        requests = []
        for image in self.images:
            present_names = sorted({entity.name for entity in image.graph.entities})
            for names, is_present in ((present_names, True), (get_absent_names(image, self.images), False)):
                names = rng.sample(names, min(PRESENCE_QUESTIONS_PER_IMAGE, len(names)))
                requests += [(image, name, is_present) for name in names]

        def observe_presence(request):
            image, name, is_present = request
            backend = self.create_backend(image.load_image())
            return backend.compute_presence_features(backend.find(name), name), is_present, image.name

        samples = map_concurrently(observe_presence, requests)
        TOOL_CALIBRATION["presence"] = fit_logistic("presence", samples)

        def estimate_presence(request):
            backend = self.create_backend(ImageInput.read(request[0]))
            return backend.estimate_referent_presence(backend.find(request[1]))

        referents = {
            (row["image"], name)
            for row, program in self.planned_rows
            if program[-1].function == "Query"
            for name in get_entity_names(program)
        }
        threshold = np.quantile(map_concurrently(estimate_presence, sorted(referents)), FALSE_REJECTION_RATE)
        TOOL_CALIBRATION["missing_threshold"] = round(float(threshold), 3)
        *weights, bias = TOOL_CALIBRATION["presence"]
        absent_logits = np.array([features for features, is_present, _ in samples if not is_present]) @ weights + bias
        rejected_share = np.mean(absent_logits < np.log(threshold / (1 - threshold)))
        print(f"false premises: {rejected_share:.1%} of the plausible absent classes are below {threshold:.3f}")

    def fit_count(self):
        """Fit the map from a detection's probability to that of one more instance, on the annotated counts."""
        cases = []
        for row, program in self.planned_rows:
            if len(program) == 2 and program[-1].function == "Count":
                backend = self.create_backend(ImageInput.read(row["image"]))
                cases.append((backend, backend.find(program[0].args[0]), int(row["answer"])))

        def compute_log_likelihood(parameters):
            TOOL_CALIBRATION["count"] = list(parameters)
            return sum(
                np.log(backend.count(objects).get_probability(answer) + 0.02) for backend, objects, answer in cases
            )

        TOOL_CALIBRATION["count"] = list(max(product((3, 4, 6), (0, 0.25, 0.5, 0.75, 1)), key=compute_log_likelihood))
        accuracy = np.mean([backend.count(objects).mode == answer for backend, objects, answer in cases])
        print(f"count: {accuracy:.1%} of {len(cases)}, not cross-validated")

    def fit_queries(self):
        """The weights of the model's proposals, the detections and the pixels in `Query(name)` and `Query(color)`."""
        predictor = Predictor(self.context.get_model(), self.context.prompts)

        def observe_query(request):
            row, program = request
            image = ImageInput.read(row["image"])
            question = QuestionContext([image], row["question"])
            prediction = predictor.predict(question.build_prompt, row["question"], CandidateSet(QuestionType.PHRASE))
            hypotheses = {text: weight for text, weight in prediction.get_hypotheses().items() if isinstance(text, str)}
            backend = self.create_backend(image)
            objects = run_program(program[:-1], backend).values[-1]
            if program[-1].args == ("color",):
                return backend.attributes.compute_color_features(objects, hypotheses)
            return backend.attributes.compute_name_features(objects, hypotheses) if objects.noun != SCENE else {}

        for attribute in ("color", "name"):
            requests = [(row, program) for row, program in self.planned_rows if program[-1].args == (attribute,)]
            requests = [(row, program) for row, program in requests if program[-1].function == "Query"]
            samples = []
            for (row, _), features in zip(requests, map_concurrently(observe_query, requests), strict=True):
                scores = [get_value_key(candidate) == get_value_key(row["answer"]) for candidate in features]
                if any(scores):
                    samples.append((np.array(list(features.values())), np.array(scores, float)))
            weights = fit_softmax_weights(samples, np.zeros(samples[0][0].shape[1]))
            TOOL_CALIBRATION[f"{attribute}_query"] = weights.round(2).tolist()
            correct_count = sum(scores[(features @ weights).argmax()] for features, scores in samples)
            direct_count = sum(scores[0] for _, scores in samples)
            print(
                f"{attribute}: {correct_count:.0f} of {len(requests)} against {direct_count:.0f}, not cross-validated"
            )


def map_concurrently(function, items):
    with ThreadPoolExecutor(12) as executor:
        return list(executor.map(function, items))


def fit_logistic(name, samples):
    """Return the weights and then the bias of a logistic regression on (features, label, group) `samples`."""
    features, labels, groups = map(np.array, zip(*samples, strict=True))
    logits = cross_val_predict(
        LogisticRegression(), features, labels, groups=groups, cv=GroupKFold(5), method="decision_function"
    )
    print(f"{name}: AUC {roc_auc_score(labels, logits):.3f} on {len(labels)} samples, {labels.mean():.0%} positive")
    model = LogisticRegression().fit(features, labels)
    return [round(float(value), 2) for value in (*model.coef_[0], model.intercept_[0])]


def main():
    stages = ["color", "detector", "presence", "count", "queries"]
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("directory", type=Path)
    parser.add_argument("questions", type=Path)
    parser.add_argument("--only", nargs="+", choices=stages, default=stages)
    arguments = parser.parse_args()
    fitter = ToolFitter(arguments.directory, arguments.questions)
    for stage in arguments.only:
        getattr(fitter, f"fit_{stage}")()
        lines = [f" {json.dumps(name)}: {json.dumps(value)}" for name, value in TOOL_CALIBRATION.items()]
        Path(calibration.__file__).with_suffix(".json").write_text("{\n" + ",\n".join(lines) + "\n}\n")


if __name__ == "__main__":
    main()
