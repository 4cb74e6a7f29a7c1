"""Refuse a run whose stages read one text in two forms.

A built folder that is given as input holds the pieces of any document that its rows cut. Those are other
documents than the whole, and than another folder's pieces, so no manifest could show that they were seen.
"""

from collections.abc import Iterator, Mapping, Sequence
from typing import Any

from tokpack.core.errors import named, refuse
from tokpack.core.hashing import digest
from tokpack.formats import FORMATS
from tokpack.planning.stage import Stage
from tokpack.sources.built import built_folders
from tokpack.sources.inputs import Sources

# The key of a provenance that lists the sources behind the built folders among its input.
INDIRECT_SOURCES = "indirect_sources"
# A source's name and size, and a hash of the folders that cut its documents, or "" if none did.
Form = tuple[str, int, str]


def indirect_sources(sources: Sources) -> list[Form]:
    folders = built_folders(sources)
    return sorted({form for built in folders for form in _forms_in(built.provenance)})


def check_forms(record: Mapping[str, Any], stages: Sequence[Stage]) -> None:
    """`record` is the new stage's, as its provenance will hold it."""
    ours = sorted(_forms_read(record))
    for stage in stages:
        theirs = _forms_read(stage.record)
        shared = {(name, size) for name, size, _ in theirs}
        for name, size, cut_by in ours:
            if (name, size) in shared and (name, size, cut_by) not in theirs:
                refuse(
                    f"The earlier stage {stage.label} read {name} in another form than this one does: "
                    "a built folder has cut its documents, so their tokens could be trained on "
                    f"twice. Set {named('data_files')} to the input that {stage.label} had.",
                    "after",
                )


def _forms_read(provenance: Mapping[str, Any]) -> set[Form]:
    direct = (source for split in provenance.get("sources", {}).values() for source in split)
    indirect = provenance.get(INDIRECT_SOURCES, [])
    return {(source["name"], source["size"], "") for source in direct} | set(map(tuple, indirect))


def _forms_in(provenance: Mapping[str, Any]) -> Iterator[Form]:
    """The forms in which a folder holds its sources."""
    cuts = _cuts_documents(provenance)
    for name, size, cut_by in _forms_read(provenance):
        yield name, size, digest([cut_by, provenance["fingerprint"]])[:16] if cuts else cut_by


def _cuts_documents(provenance: Mapping[str, Any]) -> bool:
    format, recipe = FORMATS[provenance["format"]], provenance["recipe"]
    splits = provenance["splits"].values()
    if not format.holds_rows:
        return format.cuts_shards and any(len(split["shards"]) > 1 for split in splits)
    if recipe.get("frame") or recipe.get("packing") == "concat":
        return True
    has_long = any(split["ledger"].get("overflow_documents") for split in splits)
    return has_long and recipe["overflow"] != "drop"
