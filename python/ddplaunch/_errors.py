"""The exporter's one exception."""

import contextlib
import traceback
from collections.abc import Iterator
from pathlib import Path

import torch


class ExportError(Exception):
    """The model cannot be exported. The text names the part of it that is the cause."""


@contextlib.contextmanager
def explained(what: str, fix: str) -> Iterator[None]:
    """Gives a failure inside PyTorch a short text, with the last line of the model that ran."""
    try:
        yield
    except ExportError:
        raise
    except Exception as error:
        packages = (Path(torch.__file__).parent, Path(__file__).parent)
        libraries = (*map(str, packages), contextlib.__file__, "<")
        frames = traceback.extract_tb(error.__traceback__)
        own = [frame for frame in frames if not frame.filename.startswith(libraries)]
        place = f" at {own[-1].filename}:{own[-1].lineno} ({own[-1].line})" if own else ""
        reason = str(error).strip().partition("\n")[0]
        raise ExportError(f"{what}{place}: {type(error).__name__}: {reason}\n{fix}") from error
