"""The job behind `counterlens pairs build`: select the source's reader and the models, then fill a store."""

from collections.abc import Callable, Iterator
from dataclasses import dataclass, field, replace
from functools import partial
from pathlib import Path
from typing import TYPE_CHECKING

from counterlens.datasets.photos import AnnotatedImage
from counterlens.datasets.sources import find_annotation_file, list_image_files, read_annotated_images, read_captions
from counterlens.errors import InputError
from counterlens.retrieval.store import DATABASE, PairStore
from counterlens.runtime.jobs import ProgressCallback, acquire_writer_lock
from counterlens.runtime.ray_executor import map_distributed
from counterlens.synthesis.annotation.knowledge import attach_facts, read_triples
from counterlens.synthesis.building import BuildReport, PairSource, build_store
from counterlens.synthesis.editing.editors import ImageEditor, PixelEditor
from counterlens.synthesis.pipeline import SynthesisConfig

if TYPE_CHECKING:
    from counterlens.synthesis.annotation.labeling import ImageLabeler
    from counterlens.synthesis.editing.validator import EditValidator

VALIDATED_EDITS_PER_IMAGE = 12  # below the default, since validating an edit costs far more than rendering it
LABELING_BATCH_SIZE = 8


@dataclass(frozen=True)
class ModelConfig:
    """The models of a build. Each is imported on first use, so an annotated source never imports torch.

    Attributes:
        editor: "pixels", or a diffusers inpainting model.
        validator: "auto", "none", "local", or a CLIP or SigLIP model.
        model: The local model, which labels and validates.
        labeler: A remote model that labels instead, as provider:name.
        detector: The object detection model for unlabeled images.
        device: The device of the local model, the detector and the editor.
    """

    editor: str = "pixels"
    validator: str = "auto"
    model: str | None = None
    labeler: str | None = None
    detector: str | None = None
    device: str = "auto"

    def load_labeler(self) -> ImageLabeler:
        """Load the detector and the model that create scene graphs."""
        from counterlens.decoders.backends.langchain import LangChainBackend
        from counterlens.decoders.backends.native import load_native_backend
        from counterlens.execution.tools.calibration import DETR_MODEL
        from counterlens.execution.tools.detr import Detr
        from counterlens.runtime.devices import select_device
        from counterlens.synthesis.annotation.labeling import ImageLabeler

        detector_name = self.detector or DETR_MODEL
        detector = Detr.load(detector_name, select_device(self.device))
        if self.labeler:
            return ImageLabeler(detector, LangChainBackend.from_model(self.labeler), f"{detector_name} {self.labeler}")
        model = load_native_backend(self.model, device=self.device)
        return ImageLabeler(detector, model, f"{detector_name} {model.get_model_info().name}")

    def load_editor(self) -> ImageEditor:
        """Load the editor that `editor` names."""
        if self.editor == "pixels":
            return PixelEditor()
        from counterlens.synthesis.editing.diffusion import DiffusionEditor

        return DiffusionEditor(self.editor, self.device)

    def resolve_validator_name(self, is_annotated: bool) -> str:
        """Resolve "auto". Only pixel edits of a source that `is_annotated` are exact, and need no validation."""
        if self.validator != "auto":
            return self.validator
        return "none" if is_annotated and self.editor == "pixels" else "local"

    def load_validator(self, name: str) -> EditValidator | None:
        """Load the validator `name`, which `resolve_validator_name` returned."""
        if name == "none":
            return None
        from counterlens.decoders.backends.native import load_native_backend
        from counterlens.synthesis.editing.validator import ClipScorer, EditValidator, VqaScorer

        if name == "local":
            return EditValidator(VqaScorer(load_native_backend(self.model, device=self.device)))
        scorer = ClipScorer(name)
        return EditValidator(scorer, scorer.min_logit_shift)


@dataclass(frozen=True)
class BuildJob:
    """Builds pairs from a source.

    Attributes:
        source: An annotation file, or a directory with one, or a directory of unlabeled images.
        image_directory: The directory of the annotated images, if they are not beside the annotation file.
        triples_path: A table of facts.
        max_pairs: The build stops when the store holds this many pairs.
        seed: The seed of all sampling.
        edits_per_image: The number of edits attempted on each image.
        models: The editor, validator, labeler and detector.
        num_workers: The number of Ray workers. None runs in this process.
    """

    source: Path
    image_directory: Path | None = None
    triples_path: Path | None = None
    max_pairs: int | None = None
    seed: int = 0
    edits_per_image: int | None = None
    models: ModelConfig = field(default_factory=ModelConfig)
    num_workers: int | None = None

    def run(self, store_directory: Path, on_progress: ProgressCallback | None = None) -> BuildReport:
        """Create or extend the store in `store_directory`, and report counts to `on_progress`."""
        annotation_path = find_annotation_file(self.source)
        facts = read_triples(self.triples_path) if self.triples_path else []
        images: list[AnnotatedImage] = []
        unlabeled_paths: list[Path] = []
        if annotation_path:
            images = read_annotated_images(annotation_path, self.image_directory)
        else:
            unlabeled_paths = [path for path in list_image_files(self.source) if store_directory not in path.parents]
        validator_name = self.models.resolve_validator_name(is_annotated=annotation_path is not None)
        default_edit_count = SynthesisConfig.edits_per_image if validator_name == "none" else VALIDATED_EDITS_PER_IMAGE
        store = PairStore(store_directory, create=True)
        with acquire_writer_lock(store_directory / DATABASE):
            labeling_errors: list[str] = []
            if not images:
                images, labeling_errors = self._label_images(unlabeled_paths, on_progress)
            source = PairSource(
                name=annotation_path.stem if annotation_path else self.source.resolve().name,
                images=attach_facts(images, facts),
                config=SynthesisConfig(self.seed, self.edits_per_image or default_edit_count),
                tool_names=f"{self.models.editor} {validator_name}",
                load_tools=lambda: (self.models.load_editor(), self.models.load_validator(validator_name)),
            )
            report = build_store(store, source, self.max_pairs, on_progress, self.num_workers)
        return replace(report, errors=labeling_errors + report.errors)

    def _label_images(
        self, paths: list[Path], on_progress: ProgressCallback | None
    ) -> tuple[list[AnnotatedImage], list[str]]:
        """Return the annotated images, and a message for each of `paths` that could not be read."""
        if not paths:
            raise InputError(f"{self.source}: lists no photographs that are here")
        captions = read_captions(self.source, paths)
        paths = paths[: self.max_pairs]
        batches = [paths[start : start + LABELING_BATCH_SIZE] for start in range(0, len(paths), LABELING_BATCH_SIZE)]

        def create_worker() -> Callable[[list[Path]], Iterator[AnnotatedImage | InputError]]:
            return partial(self.models.load_labeler().label_files, self.source, captions=captions)

        images = []
        errors = []
        for result in map_distributed(create_worker, batches, self.num_workers):
            if isinstance(result, AnnotatedImage):
                images.append(result)
            else:
                errors.append(str(result))
            if on_progress:
                on_progress(len(images) + len(errors), len(paths))
        return sorted(images, key=lambda image: image.name), errors
