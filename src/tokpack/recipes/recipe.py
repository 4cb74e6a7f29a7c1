"""A recipe holds the options that change the rows. Making one checks them, and reads no input."""

from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any, ClassVar, Literal

from tokpack.core.errors import TokpackError
from tokpack.core.options import Option, Options, option
from tokpack.formats import FORMATS
from tokpack.formats.format import Format
from tokpack.identity.fingerprint import components_of
from tokpack.processors.pipeline import as_processors
from tokpack.processors.processor import Processor


def about_in(info: Any) -> dict[str, str]:
    """What a `DatasetInfo` says of the data's origin."""
    values = {
        name: getattr(info, name) for name in ("description", "license", "homepage", "citation")
    }
    return {name: str(value) for name, value in values.items() if value}


@dataclass(frozen=True)
class Script:
    """A user's class that extends a builder with hooks of its own."""

    name: str
    sha256: str | None  # Of its file, which a notebook lacks.
    code: str  # The hash of its code and its attributes.
    values: Any  # The values of its attributes, which may name files that it reads.
    path: str | None = None  # The file that gives the class when it is loaded.
    options: tuple[tuple[str, Option, Any], ...] = ()  # Its own options that were given.


class Recipe(Options):
    BUILDER: ClassVar[str]
    IS_BUILDER: ClassVar[bool] = True  # If not, it has a command of its own, and no recipe file.
    HAS_DOCUMENTS: ClassVar[bool] = False  # Whether it can write the formats that hold documents.

    processors: tuple[Processor, ...] = option(
        (), "Processors to run on the rows.", convert=as_processors, cli="none", recorded=False
    )
    format: Literal["parquet", "megatron", "nanogpt", "llmc"] = option(
        "parquet", "The files to write. All but parquet hold whole documents, unpacked."
    )
    script: Script | None = None
    about: dict[str, str] | None = None  # See `about_in`.

    def check(self) -> None:
        if not self.file_format.holds_rows and (self.processors or not self.HAS_DOCUMENTS):
            raise TokpackError(
                f"The format {self.format} holds plain documents. "
                "Build it with packed_text, and with no processors."
            )

    @property
    def file_format(self) -> Format:
        return FORMATS[self.format]

    @classmethod
    def fingerprinted(cls, record: Mapping[str, Any]) -> Any:
        """What the fingerprint is the hash of. `record` may be the provenance of any release."""
        return components_of(record, cls.declared())
