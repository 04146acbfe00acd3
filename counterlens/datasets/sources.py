"""Detection and reading of image sources: annotation files and plain directories."""

from collections.abc import Collection, Mapping
from pathlib import Path
from typing import Any

from counterlens.datasets.coco import read_coco_images
from counterlens.datasets.gqa import convert_visual_genome_scene, read_gqa_images
from counterlens.datasets.photos import AnnotatedImage
from counterlens.datasets.questions import resolve_image_path
from counterlens.datasets.tables import read_json, read_table
from counterlens.errors import InputError, format_error
from counterlens.images.loading import ImageInput
from counterlens.runtime.files import read_text

IMAGE_SUFFIXES = {".jpg", ".jpeg", ".jfif", ".png", ".webp", ".heic", ".heif", ".avif", ".gif", ".tif", ".tiff", ".bmp"}
_ANNOTATION_PATTERNS = ("*sceneGraphs.json", "scene_graphs.json", "panoptic_*.json", "instances_*.json")
_CAPTION_TABLES = ("captions.csv", "captions.tsv", "captions.jsonl", "captions.json")


def find_annotation_file(source: Path) -> Path | None:
    """Return the annotation file that `source` is or contains, or None for a plain directory of images."""
    if not source.is_dir():
        return source
    matches = sorted(path for pattern in _ANNOTATION_PATTERNS for path in source.glob(pattern))
    if len(matches) > 1:
        raise InputError(f"{source}: holds {', '.join(path.name for path in matches)}; name the one to use")
    return matches[0] if matches else None


def read_annotated_images(path: Path, image_directory: Path | None = None) -> list[AnnotatedImage]:
    """Read GQA, Visual Genome or COCO annotations from `path`. `image_directory` defaults to the data set's own."""
    document = read_json(path)
    image_directory = image_directory or _find_image_directory(path)
    if not image_directory.is_dir():
        raise InputError(f"{image_directory}: not a directory of images; name one with --images")
    try:
        if isinstance(document, list):
            return read_gqa_images(_convert_visual_genome(document, image_directory), image_directory)
        if "annotations" in document:
            return read_coco_images(document, image_directory, mask_directory=path.with_suffix(""))
        return read_gqa_images(document, image_directory)
    except InputError:
        raise
    except (LookupError, TypeError, ValueError, AttributeError, ZeroDivisionError) as error:
        raise InputError(f"{path}: not GQA, Visual Genome or COCO annotations ({format_error(error)})") from error


def list_image_files(directory: Path, suffixes: Collection[str] = IMAGE_SUFFIXES) -> list[Path]:
    """Return the files under `directory` that have one of `suffixes`, sorted, without hidden ones."""
    files = [path for path in sorted(directory.rglob("*")) if path.suffix.lower() in suffixes and path.is_file()]
    files = [path for path in files if not any(part.startswith(".") for part in path.relative_to(directory).parts)]
    if not files:
        raise InputError(f"{directory}: holds no photographs")
    return files


def read_captions(directory: Path, files: list[Path]) -> dict[Path, str]:
    """Read captions from a table of image and caption in `directory`, and from a .txt file beside each of `files`."""
    captions = {file: read_text(file.with_suffix(".txt")) for file in files if file.with_suffix(".txt").is_file()}
    for table_path in filter(Path.is_file, map(directory.joinpath, _CAPTION_TABLES)):
        for record in read_table(table_path, ["image", "caption"]):
            file = resolve_image_path(record.get_text("image"), directory)
            if record.error or not file.is_file():
                reason = record.error or f"there is no image {file}"
                raise InputError(f"{table_path}, line {record.line_number}: {reason}")
            captions[file] = f"{captions.get(file, '')}\n{record.get_text('caption')}".strip()
    return captions


def _find_image_directory(path: Path) -> Path:
    split = path.stem.partition("_")[2] or "images"  # COCO keeps instances_val2017.json's images in val2017
    candidates = [path.parent / "images", path.parent / split, path.parent.parent / split]
    return next(filter(Path.is_dir, candidates), path.parent)


def _convert_visual_genome(scenes: list[Mapping[str, Any]], image_directory: Path) -> dict[str, Any]:
    """Convert the `scenes` whose image exists. Boxes cannot be normalized without the image's size."""
    graphs = {}
    for scene in scenes:
        file = image_directory / f"{scene['image_id']}.jpg"
        if file.is_file():
            graphs[file.stem] = convert_visual_genome_scene(scene, ImageInput.read(file).decode().size)
    return graphs
