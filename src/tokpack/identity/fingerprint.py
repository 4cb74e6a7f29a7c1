"""What made a result. The cache, staging, checkpoints and the card's command all go by it.

    recipe          the builder, options, user code, tokenizer, and the sources' names and sizes
    fingerprint     its hash: the same on every machine, and in every release
    input_version   the sources' modification times or ETags
    key             all of those, and the code that made the rows

Nothing is reused where we cannot tell whether something changed.
"""

import functools
import uuid
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from importlib.metadata import PackageNotFoundError, version
from typing import Any, Self

from tokpack.core.errors import warn
from tokpack.core.hashing import digest
from tokpack.core.options import Option, non_defaults

# Raise it when a wrong result is corrected, so that no row from before is reused.
ROWS_VERSION = 4
# The key of a record that names its rule of decontamination. Without it, the rule went by tokens.
DECONTAMINATED_BY = "decontaminated_by"
TIMES = "the input's modification times"
NAMED_FILES = "the files that its code's arguments name"


@dataclass(frozen=True)
class Identity:
    fingerprint: str
    input_version: str
    # A short hash of each component, by which a checkpoint can say what differs.
    digests: dict[str, str]

    @classmethod
    def of(
        cls,
        recipe: Any,
        input_version: str,
        uncacheable_reasons: Sequence[str] = (),
        named_files: str = "",
    ) -> Self:
        """`named_files` is the version of the files that the arguments of a user's code name."""
        for reason in uncacheable_reasons:
            warn(f"No earlier rows, ranks or checkpoints are reused, since {reason}")
            input_version = uuid.uuid4().hex
        components = {**recipe, TIMES: input_version} if isinstance(recipe, Mapping) else {}
        components |= components.pop("options", {})
        if named_files:
            components[NAMED_FILES] = named_files
            input_version = digest([input_version, named_files])
        digests = {name: digest(value)[:12] for name, value in components.items()}
        return cls(digest(recipe), input_version, digests)

    @property
    def job(self) -> str:
        """A name for the work that was asked for, whichever release does it."""
        return digest([self.fingerprint, self.input_version])[:16]

    @property
    def key(self) -> str:
        return digest([self.job, ROWS_VERSION, version_of("tokpack")])[:32]


def components_of(record: Mapping[str, Any], declared: Mapping[str, Option]) -> dict[str, Any]:
    """What a fingerprint covers, from a recipe's record in the provenance.

    Options at their defaults are left out, so that a new option leaves old fingerprints valid.
    """
    options = non_defaults(record["recipe"], declared)
    options.pop("processors", None)
    options.pop("splits", None)  # What it chose shows in the sources, however it was said.
    script, tokenizer = record["script"] or {}, record.get("tokenizer")
    sources = {
        split: [{"name": source["name"], "size": source["size"]} for source in found]
        for split, found in record.get("sources", {}).items()
    }
    where_present = {
        "code": script.get("code"),
        "tokenizer": tokenizer and tokenizer["sha256"],
        "chat_template": record.get("chat_template_sha256"),
        "sources": sources,
        DECONTAMINATED_BY: record.get(DECONTAMINATED_BY),
    }
    return {
        "builder": record["builder"],
        "script": script.get("sha256"),
        "options": options,
        "processors": record["recipe"]["processors"],
    } | {name: value for name, value in where_present.items() if value}


@functools.cache  # Each look-up searches the import path and parses a library's whole description.
def version_of(library: str) -> str | None:
    try:
        return version(library)
    except PackageNotFoundError:
        return None
