"""The graph as a LangChain tool, for an agent whose model takes no images."""

from pathlib import Path
from typing import Any

from langchain_core.tools import BaseTool, StructuredTool, ToolException
from pydantic import BaseModel, Field

from counterlens.datasets.sources import list_image_files
from counterlens.errors import DecodingError, InputError
from counterlens.graph.builder import build_graph
from counterlens.graph.context import GraphContext
from counterlens.graph.inputs import MAX_IMAGES
from counterlens.graph.settings import Settings
from counterlens.images.sources import ImageResolver

MAX_LISTED_FILES = 100
MAX_EVIDENCE_ITEMS = 10


class ImageToolInput(BaseModel):
    """Answer a question about one or more image files. With no images, list the files' names."""

    images: list[str] = Field(default=[], max_length=MAX_IMAGES, description="The images' file names.")
    question: str = Field(default="", description="One short question about what the images show.")
    offset: int = Field(default=0, ge=0, description="The number of names that a listing skips.")


def image_tool(
    image_folder: str | Path,
    settings: Settings | None = None,
    *,
    fetch_urls: bool = False,
    context: GraphContext | None = None,
) -> BaseTool:
    """Return the tool `ask_about_images`.

    Its message has the answer, the confidence, the evidence and the notes, and its artifact is the graph's result.

    Args:
        image_folder: The only directory that the tool reads and lists, because the agent chooses the file names.
        settings: The graph's settings.
        fetch_urls: Let the agent name HTTP and HTTPS URLs.
        context: Supplies components, such as a model or a detector, to the graph.
    """
    graph = build_graph(settings, checkpointer=False, context=context)
    directory = Path(image_folder).resolve()
    resolver = ImageResolver(directory, fetch_urls)

    def ask_about_images(
        images: list[str] | None = None, question: str = "", offset: int = 0
    ) -> tuple[str, dict[str, Any]]:
        try:
            if not images:
                return _list_images(directory, offset)
            result = graph.invoke({"images": [resolver.read(name) for name in images], "question": question})
        except (InputError, DecodingError) as error:  # the agent can retry with other arguments
            raise ToolException(f"{error}. A call with no images lists the files.") from error
        return _format_result(result, images), result

    return StructuredTool.from_function(
        ask_about_images,
        description=ImageToolInput.__doc__,
        args_schema=ImageToolInput,
        response_format="content_and_artifact",
        handle_tool_error=True,
    )


def _list_images(directory: Path, offset: int) -> tuple[str, dict[str, Any]]:
    try:
        paths = [path for path in list_image_files(directory) if path.resolve().is_relative_to(directory)]
    except InputError:  # it has none
        paths = []
    names = [path.relative_to(directory).as_posix() for path in paths[offset : offset + MAX_LISTED_FILES]]
    lines = [f"Image files: {len(paths)}", *names]
    if offset + len(names) < len(paths):
        lines.append(f"For more names, call again with offset {offset + len(names)}.")
    return "\n".join(lines), {"images": names, "count": len(paths)}


def _format_result(result: dict[str, Any], image_names: list[str]) -> str:
    lines = [result["answer"]]
    if result["confidence"] is not None:
        lines.append(f"Confidence: {result['confidence']:.2f}")
    for item in result["evidence"][:MAX_EVIDENCE_ITEMS]:
        location = ""
        if item["box"]:
            page = f", page {item['page']}" if item.get("page") else ""
            box = ", ".join(f"{coordinate:.2f}" for coordinate in item["box"])
            location = f" ({image_names[item['image']]}{page}, box [{box}])"
        lines.append(f"Evidence: {item['text']}{location}")
    lines += [f"Note: {note}" for note in result["notes"]]
    return "\n".join(lines)
