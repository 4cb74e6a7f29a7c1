"""Word the failure of a filesystem or of another library as an error of tokpack's."""

from collections.abc import Iterator
from contextlib import contextmanager

from tokpack.core.errors import TokpackError, first_line


@contextmanager
def failing(what: str, remedy: str = "", *others: type[Exception]) -> Iterator[None]:
    """An `OSError`, or one of the `others`, becomes "what: its cause. remedy"."""
    kinds: tuple[type[Exception], ...] = (OSError, *others)
    try:
        yield
    except TokpackError:
        raise
    except kinds as error:
        raise TokpackError(f"{what}: {first_line(error)}. {remedy}".rstrip()) from error
