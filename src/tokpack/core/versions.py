"""The versions of installed libraries, and the refusal of a `datasets` that lacks what we use."""

import functools
import importlib
from importlib.metadata import PackageNotFoundError, version
from typing import Any

from tokpack.core.errors import TokpackError


@functools.cache  # Each look-up searches the import path and parses a library's whole description.
def version_of(library: str) -> str | None:
    try:
        return version(library)
    except PackageNotFoundError:
        return None


def import_private(module: str, name: str) -> Any:
    """A name from one of the inner modules of `datasets`."""
    try:
        return getattr(importlib.import_module(f"datasets.{module}"), name)
    except (ImportError, AttributeError):
        raise _unsupported(f"{module}.{name}") from None


def require_private(owner: object, *names: str) -> None:
    """`datasets` may rename any of these. An override of one would then silently not be called."""
    for name in names:
        if not hasattr(owner, name):
            raise _unsupported(name)


def _unsupported(missing: str) -> TokpackError:
    return TokpackError(
        f"datasets {version_of('datasets')} has no {missing}, which tokpack needs. This tokpack "
        "works with datasets 3.6 to 5.2. Upgrade tokpack, or run `pip install 'datasets>=3.6,<5.3'`."
    )
