"""Where and how a job is run. None of these options changes a row."""

import os
from typing import Any

from tokpack.core.errors import TokpackError, named
from tokpack.core.options import option
from tokpack.engines.engine import Engine
from tokpack.storage.urls import is_in_repository


class OutputOptions(Engine):
    out: Any = option(None, "The folder or URL to write. Required.", cli="text", holds="paths")
    overwrite: bool = option(False, "Replace what tokpack wrote there before.")
    fingerprint: str | None = option(
        None, "Refuse to build unless the recipe has this fingerprint, as a card gives it."
    )
    license: str | None = option(None, "The licence id for the card, such as cc0-1.0.")
    description: str | None = option(None, "A paragraph for the top of the card.")
    storage_options: Any = option(None, "Options for fsspec.", cli="none")

    def check(self) -> None:
        if not (self.out and isinstance(self.out, str | os.PathLike)):
            raise TokpackError(f"There is no output folder. Name one with {named('out')}.")
        if is_in_repository(self.out):
            raise TokpackError(
                "A build cannot write to a Hub repository, where each file would cost several "
                "commits. Build into a local folder, and send that with `tokpack push`."
            )
        super().check()
