"""The `doctor` command, which verifies a model on this machine."""

from typing import Annotated, Any, Literal

import typer

from counterlens.apps.cli.options import AsJson
from counterlens.apps.cli.terminal import console, print_metrics

commands = typer.Typer()


@commands.command("doctor")
def verify_model(
    model: Annotated[str | None, typer.Option(help="A Hugging Face name or a directory.")] = None,
    precision: Literal["fast", "exact"] = "fast",
    device: str = "auto",
    compiled: Annotated[bool, typer.Option("--compiled", help="Check the compiled step.")] = False,
    backend: Annotated[
        Literal["auto", "general"], typer.Option(help="general: the model's own forward pass.")
    ] = "auto",
    as_json: AsJson = False,
) -> None:
    """Report the backend, device and memory, and check decoding, scoring, a conversation and JSON output."""
    with console.status("checking"):
        from counterlens.decoders.backends.native import load_native_backend
        from counterlens.images.loading import ImageInput
        from counterlens.synthesis.starter import draw_demo_image

        local_model = load_native_backend(model, precision, device, compiled, backend)
        results = local_model.run_checks(ImageInput.from_pil(draw_demo_image()))
    model_info = local_model.get_model_info()
    report: dict[str, Any] = {
        "model": model_info.name,
        "family": model_info.model_type,
        "backend": model_info.backend,
        "thinking": local_model.supports_thinking,
        "device": model_info.device,
        "activations": model_info.dtype,
        "kernel": model_info.kernel,
        "memory_gb": round(model_info.memory_bytes / 1e9, 1),
    }
    for check_name, result in results.items():
        report[check_name] = {"passed": result.is_passed(precision == "exact")}
        if result.max_difference is not None:
            report[check_name]["largest_difference"] = round(result.max_difference, 5)
        if result.error:
            report[check_name]["error"] = result.error
    print_metrics(report, as_json)
    raise typer.Exit(0 if all(report[check_name]["passed"] for check_name in results) else 1)
