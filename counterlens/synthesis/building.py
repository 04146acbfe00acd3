"""Runs the pipeline over a source and writes the pairs to a store. An interrupted build resumes where it stopped."""

import json
from collections.abc import Callable, Iterator, Sequence
from contextlib import closing
from dataclasses import dataclass, field
from functools import partial
from itertools import islice
from typing import TYPE_CHECKING

from counterlens.datasets.photos import AnnotatedImage
from counterlens.errors import InputError, SetupError
from counterlens.retrieval.store import PairStore
from counterlens.runtime.jobs import ProgressCallback
from counterlens.runtime.ray_executor import map_distributed
from counterlens.synthesis.editing.editors import ImageEditor, PixelEditor
from counterlens.synthesis.pipeline import PairGenerator, PairWithImages, SynthesisConfig

if TYPE_CHECKING:
    from counterlens.synthesis.editing.validator import EditValidator

ImageJob = tuple[str, int]  # the job's id in the store, and the index of its image in the source


@dataclass
class BuildReport:
    """The outcome of a build or an import.

    Attributes:
        added_count: The number of pairs added to the store.
        rejected_edit_count: The number of edits that the validator rejected.
        errors: One message for each image or row that was skipped.
    """

    added_count: int = 0
    rejected_edit_count: int = 0
    errors: list[str] = field(default_factory=list)


@dataclass
class JobResult:
    """The pairs of one image, or the `error` that it raised."""

    job_id: str
    pairs_by_id: dict[str, PairWithImages] = field(default_factory=dict)
    rejected_edit_count: int = 0
    error: str = ""


@dataclass(frozen=True)
class PairSource:
    """Annotated images, and the parameters with which they become pairs.

    Attributes:
        name: Identifies the source in the store.
        images: The annotated images.
        config: The generation parameters.
        tool_names: The names of the editor and the validator, which the store records.
        load_tools: Loads the editor and the validator. It runs once in each worker.
    """

    name: str
    images: Sequence[AnnotatedImage]
    config: SynthesisConfig
    tool_names: str = ""
    load_tools: Callable[[], tuple[ImageEditor, EditValidator | None]] = lambda: (PixelEditor(), None)

    def serialize_config(self) -> str:
        """Return the JSON of everything that determines the pairs, as the store records it."""
        config = self.config
        fields = {"seed": config.seed, "edits": config.edits_per_image, "questions": config.max_questions_per_edit}
        return json.dumps(fields | {"tools": self.tool_names})

    def create_worker(self, max_pairs: int | None) -> Callable[[ImageJob], Iterator[JobResult]]:
        """Return the function that runs one job and generates at most `max_pairs` pairs for it."""
        generator = PairGenerator(self.name, self.images, self.config, *self.load_tools())
        return partial(_run_job, generator, max_pairs)


def build_store(
    store: PairStore,
    source: PairSource,
    max_pairs: int | None = None,
    on_progress: ProgressCallback | None = None,
    num_workers: int | None = None,
) -> BuildReport:
    """Add the pairs of `source` to `store`.

    Args:
        store: The store to extend.
        source: The images and the generation parameters.
        max_pairs: The build stops when `store` holds this many pairs.
        on_progress: Receives the completed and the total count.
        num_workers: The number of Ray workers. None runs in this process.
    """
    config_json = source.serialize_config()
    stored_config_json = store.get_recipe(source.name)
    if stored_config_json not in (None, config_json):
        raise SetupError(
            f"{store.directory}: {source.name} was begun with {stored_config_json}; use those settings or a new store"
        )
    report = BuildReport()
    initial_count = len(store)
    finished_job_ids = store.get_finished_jobs()
    jobs = [(f"{source.name}/{image.name}", index) for index, image in enumerate(source.images)]
    pending_jobs = [(job_id, index) for job_id, index in jobs if job_id not in finished_job_ids]
    if max_pairs is not None and initial_count >= max_pairs:
        pending_jobs = []
    with closing(map_distributed(partial(source.create_worker, max_pairs), pending_jobs, num_workers)) as results:
        for completed_count, result in enumerate(results, len(jobs) - len(pending_jobs) + 1):
            report.rejected_edit_count += result.rejected_edit_count
            if result.error:
                report.errors.append(result.error)
                continue
            store.save_recipe(source.name, config_json)
            is_full = _save_result(result, store, max_pairs)
            if on_progress and max_pairs:
                on_progress(len(store), max_pairs)
            elif on_progress:
                on_progress(completed_count, len(jobs))
            if is_full:
                break
    report.added_count = len(store) - initial_count
    return report


def _run_job(generator: PairGenerator, max_pairs: int | None, job: ImageJob) -> Iterator[JobResult]:
    job_id, image_index = job
    result = JobResult(job_id)
    initial_rejected_count = generator.rejected_edit_count
    try:
        for pair, images in generator.generate_pairs(generator.images[image_index]):
            result.pairs_by_id.setdefault(pair.id, (pair, images))
            if len(result.pairs_by_id) == max_pairs:
                break
    except InputError as error:
        result.error = str(error)
    result.rejected_edit_count = generator.rejected_edit_count - initial_rejected_count
    yield result


def _save_result(result: JobResult, store: PairStore, max_pairs: int | None) -> bool:
    """Return whether `store` is full. The job then stays unfinished, so a higher `max_pairs` resumes it."""
    capacity = None if max_pairs is None else max_pairs - len(store)
    entries = list(islice((entry for pair_id, entry in result.pairs_by_id.items() if pair_id not in store), capacity))
    is_full = len(entries) == capacity
    pairs = [pair for pair, _ in entries]
    images = {image for _, pair_images in entries for image in pair_images}
    store.add(pairs, images, None if is_full else result.job_id)
    return is_full
