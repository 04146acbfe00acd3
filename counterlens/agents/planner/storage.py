"""The planner's file format: a directory with one safetensors file, whose header holds the `PlannerConfig`."""

import json
from pathlib import Path
from typing import Any

from safetensors import SafetensorError, safe_open
from safetensors.torch import save
from torch import Tensor

from counterlens.agents.planner.network import PlannerConfig, TranslationModel
from counterlens.agents.planner.operations import END, OPERATIONS, get_operation
from counterlens.errors import SetupError, format_error
from counterlens.runtime.files import write_atomically

FORMAT_VERSION = 2  # increment it when the network or the encoder changes
WEIGHTS = "planner.safetensors"
DEFAULT_PLANNER_DIRECTORY = Path(__file__).parent
# Format 1 stores no table of operations. It is always this one, of functions and their numbers of parameters.
_FORMAT_1_ARITIES = (
    ("Find", 1), ("Filter", 1), ("Relate", 3), ("Query", 1), ("Verify", 1), ("Verify", 3), ("Exist", 0),
    ("Choose", 2), ("Choose", 4), ("Choose", 1), ("Same", 1), ("Different", 1), ("Common", 0), ("And", 0), ("Or", 0),
    ("Count", 0), ("Compare", 1), ("Add", 0), ("Subtract", 0), ("Lookup", 1), ("Describe", 0),
)  # fmt: skip


def save_model(model: TranslationModel, directory: Path) -> None:
    """Write `model` to `directory`, in fp16."""
    tensors = {name: tensor.half() for name, tensor in model.state_dict().items()}
    write_tensors(directory / WEIGHTS, tensors, model.config.model_dump())


def load_model(directory: Path) -> TranslationModel:
    """Load the model in `directory` for inference. Raise `SetupError` if its file is missing or invalid."""
    path = directory / WEIGHTS
    if not path.is_file():
        raise SetupError(
            f"planner {directory}: no {WEIGHTS} there; give nearest, or a directory from `counterlens train`"
        )
    tensors, header = read_tensors(path)
    try:
        model = TranslationModel(PlannerConfig.model_validate(header))
        model.load_state_dict(tensors)
    except (ValueError, RuntimeError) as error:
        raise SetupError(f"{path}: the weights do not match the header; copy or train the planner again") from error
    if unknown_operations := [operation for operation in model.config.operations if operation not in OPERATIONS]:
        function, slots = unknown_operations[0]
        raise SetupError(f"{path}: uses the unknown function {function}({', '.join(slots)}); upgrade counterlens")
    if not all(tensor.isfinite().all() for tensor in tensors.values()):
        raise SetupError(f"{path}: some weights are NaN or infinite; copy or train the planner again")
    for parameter in model.parameters():
        if parameter.dim() == 2:  # a matrix product with few rows is faster with column-major weights
            parameter.data = parameter.data.T.contiguous().T
    return model.eval().requires_grad_(False)


def write_tensors(path: Path, tensors: dict[str, Tensor], header: dict[str, Any]) -> None:
    """Atomically write `tensors` to `path`, with `header` and the format version as metadata."""
    # One metadata entry, because safetensors writes several in a nondeterministic order.
    write_atomically(path, save(tensors, {"counterlens": json.dumps({"format": FORMAT_VERSION, **header})}))


def read_tensors(path: Path) -> tuple[dict[str, Tensor], dict[str, Any]]:
    """Return the tensors and the header that `write_tensors` wrote to `path`."""
    try:
        with safe_open(path, "pt") as file:
            header = json.loads(file.metadata()["counterlens"])
            version = header.pop("format")
            tensors = {name: file.get_tensor(name) for name in file.offset_keys()}
    except (SafetensorError, ValueError) as error:
        raise SetupError(f"{path}: damaged ({format_error(error)}); copy or train the planner again") from error
    except (KeyError, TypeError, AttributeError) as error:
        raise SetupError(f"{path}: not written by `counterlens train`") from error
    if version == 1:
        header["operations"] = (END, *(get_operation(function, arity) for function, arity in _FORMAT_1_ARITIES))
    elif version != FORMAT_VERSION:
        raise SetupError(
            f"{path}: has format {version}, and this version reads 1 to {FORMAT_VERSION}; train the planner again"
        )
    return tensors, header
