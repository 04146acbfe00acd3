"""The exception hierarchy. Each message is one line that names the input, the cause and the next step."""

from importlib import import_module
from types import ModuleType

from pydantic import ValidationError

MAX_REPORTED_VALIDATION_ERRORS = 3


class CounterlensError(Exception):
    """The base class of every error that counterlens raises on purpose."""


class InputError(CounterlensError, ValueError):
    """A question, image or file is invalid."""


class SetupError(CounterlensError):
    """A model, store or setting is unusable, independently of the question."""


class DecodingError(CounterlensError):
    """A model failed during generation."""


class ProgramError(InputError):
    """A program is malformed, or cannot be executed on a scene graph."""


class ContextLengthError(InputError):
    """A prompt has more tokens than the model's context holds."""


def format_error(error: BaseException) -> str:
    """Return `error` as a single line, without a traceback."""
    if isinstance(error, ValidationError):
        return _format_validation_error(error)
    if isinstance(error, OSError) and error.strerror:
        return f"{error.filename}: {error.strerror}" if error.filename else error.strerror
    message = " ".join(str(error).split())
    return message if isinstance(error, CounterlensError) else f"{type(error).__name__}: {message}"


def _format_validation_error(error: ValidationError) -> str:
    messages = []
    for details in error.errors()[:MAX_REPORTED_VALIDATION_ERRORS]:
        location = ".".join(map(str, details["loc"]))
        messages.append(f"{location}: {details['msg']}" if location else details["msg"])
    return "; ".join(messages).replace("Value error, ", "")


def import_extra(module_name: str, extra: str) -> ModuleType:
    """Import the optional dependency `module_name`, or raise a `SetupError` that names the `extra` to install."""
    try:
        return import_module(module_name)
    except ImportError as error:
        missing_module = error.name or module_name
        raise SetupError(f"{missing_module} is not installed; run: pip install 'counterlens[{extra}]'") from error
