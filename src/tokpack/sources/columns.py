"""Which columns a builder reads, and how they are found among those that a source has."""

import functools
from collections.abc import Sequence
from dataclasses import dataclass, replace

from tokpack.core.errors import TokpackError, listing

# These tell where the documents and the padding lie in rows of `input_ids`.
LAYOUT = ("seq_lengths", "attention_mask")
NOT_DOCUMENTS = (
    "Rows are not documents: their edges, padding and tokenizer would be lost. "
    "Give the whole folder that tokpack built, or the text that they were made of."
)


class MissingColumn(Exception):
    """An error whose message continues a sentence that begins with the file or record."""


@dataclass(frozen=True)
class Columns:
    content: tuple[str, ...]  # At least one of these must exist.
    option: str  # The option that names another.
    extra: tuple[str, ...] = ()  # A table must have these; a JSON record may lack them.
    optional: tuple[str, ...] = ()
    # Whether built rows are wanted. If not, their `LAYOUT` is read too, so that they can be refused.
    takes_rows: bool = False
    takes_tokens: bool = False  # Whether token files may be read instead of columns.
    eos_id: int | None = None  # What ends a document in a token file that does not say.
    takes_all: bool = False  # Every column, whatever its name.
    warns_of_others: bool = False
    paths: tuple[str, ...] = ()  # The columns that filters and `validation_by` name.
    named: tuple[str, ...] = ()  # The columns that the user chose, where a record needs several.

    @property
    def names(self) -> tuple[str, ...]:
        return tuple(dict.fromkeys(self.content + self.extra + self.optional))

    @functools.cached_property
    def nested(self) -> tuple[str, ...]:
        """The names with dots, which lead into another column unless one has that very name."""
        return tuple(dict.fromkeys(n for n in self.content + self.extra + self.named if "." in n))

    def is_among(self, name: str, keys: Sequence[str]) -> bool:
        """Whether `name` is one of `keys`, or may lie inside one."""
        return bool(spellings(name, keys) or spellings(name.partition(".")[0], keys))

    def with_paths(self, paths: Sequence[str]) -> "Columns":
        """Also read these columns. A dot may belong to a name, or lead into a column."""
        plain = [path for path in paths if "." not in path]
        dotted = [name for path in paths if "." in path for name in (path, path.split(".")[0])]
        extra, optional = (*self.extra, *plain), (*self.optional, *dotted)
        return replace(self, extra=extra, optional=optional, paths=(*self.paths, *plain, *dotted))

    def unread(self, keys: Sequence[str], found: dict[str, str]) -> tuple[str, ...]:
        """The keys that are passed over, where a builder warns of those."""
        read = set(found.values())
        return tuple(key for key in keys if key not in read) if self.warns_of_others else ()

    def in_header(
        self, header: Sequence[str], label: str, is_shard: bool = False
    ) -> dict[str, str]:
        """Map each wanted name that a table has to the table's spelling of it."""
        try:
            found = self.in_record(tuple(header), is_shard)
        except MissingColumn as error:
            raise TokpackError(f"{label} {error}") from None
        for name in self.extra:
            if not self.is_among(name, header):
                raise TokpackError(f"{label} {absent(name, header)} Name one of those.")
        return found

    def in_record(self, keys: tuple[str, ...], is_shard: bool = False) -> dict[str, str]:
        if self.takes_all:
            return {key: key for key in keys}
        found = {}
        roots = [name.partition(".")[0] for name in self.nested if not spellings(name, keys)]
        for name in (*self.names, *roots):
            matches = spellings(name, keys)
            if len(matches) > 1:
                raise MissingColumn(f"has {name!r} more than once: {listing(matches)}. Rename one.")
            if matches:
                found[name] = matches[0]
        content = [found.get(name, name) for name in self.content if self.is_among(name, keys)]
        if not self.takes_rows and ("input_ids" not in keys or content in ([], ["input_ids"])):
            layout = [name for name in LAYOUT if name in keys]
            if is_shard or (not content and "input_ids" in keys and "seq_lengths" in keys):
                raise MissingColumn(f"holds built rows. {NOT_DOCUMENTS}")
            if not content and "input_ids" in keys and layout:
                raise MissingColumn(
                    f"{absent(self.content[0], keys)} These look like padded rows. {NOT_DOCUMENTS} "
                    "If none is padded, 'input_ids' can be named as the column of documents."
                )
            found = {name: name for name in layout} | found
        if not content:
            raise MissingColumn(f"{absent(self.content[0], keys)} Set {self.option}.")
        return found


# Every column of a record, with a text file's one named "text". None can be missing, so no option is named.
ALL_COLUMNS = Columns(("text",), "", takes_all=True)


def absent(name: str, existing: Sequence[str]) -> str:
    return f"has no column {name!r}. It has {listing(existing)}."


def spellings(name: str, keys: Sequence[str]) -> list[str]:
    """The keys that are `name`, or else differ from it only by letter case and outer spaces."""
    exact = [key for key in keys if key == name]
    return exact or [key for key in keys if str(key).strip().casefold() == name.casefold()]
