"""Fill the token cache: name the entries that parts need, and make those that are missing."""

import dataclasses
import functools
from collections.abc import Callable, Iterable, Sequence
from typing import Any, TypeVar

import numpy as np

from tokpack.core.errors import TokpackError, counted, log, named
from tokpack.core.hashing import digest
from tokpack.core.ledger import Ledger
from tokpack.documents.part import Part
from tokpack.engines.engine import Engine
from tokpack.identity.fingerprint import ROWS_VERSION, version_of
from tokpack.mixing.cache.entries import LAYOUT, Entry, EntryUnit, summary_of, tokenize
from tokpack.mixing.cache.store import CacheFile, TokenCache, write_tail
from tokpack.sources.reading import check_filter_columns
from tokpack.sources.units import plan_units

T = TypeVar("T")
# These choose which records are read, and show in an entry's extents.
_NOT_IN_KEYS = ("splits", "max_docs", "validation_docs", "unit_bytes")


def fill(
    parts: Sequence[Part], cache: TokenCache, engine: Engine, share: slice = slice(None)
) -> list[Entry]:
    """Return the entries, in the order of the parts and of their input. A rank fills only its `share`."""
    units = entry_units(parts)[share]
    warnings = {unit: _filter_warnings(parts[unit.part], unit) for unit in units}
    files = ((unit, cache.open(unit.name)) for unit in units)
    found = {unit: summary_of(file) for unit, file in files if file}
    missing = _missing(units, found, engine)
    for number in {unit.part for unit in missing}:  # Once, before workers are forked.
        parts[number].encoding.loaded_tokenizer.suggest_extra(missing)
        parts[number].encoding.loaded_tokenizer.load_backend()
    work = functools.partial(_make, parts, cache)
    with engine.run(work, missing, "Tokenizing", lambda _, summary: summary.tokens) as finished:
        made = dict(finished)
    if made:
        cache.remove_partial_files({unit.name for unit in made})
    log.info(
        "Found %s in the token cache, and tokenized %s.",
        counted(sum(summary.tokens for summary in found.values()), "token"),
        f"{sum(summary.tokens for summary in made.values()):,}",
    )
    cache.mark_used(unit.name for unit in found)
    found |= made
    return [Entry(cache, parts[unit.part], unit, found[unit], warnings[unit]) for unit in units]


def scan(
    entries: Sequence[Entry],
    key: Any,
    scanner: Callable[[], Callable[[Entry], np.ndarray]],
    engine: Engine,
    title: str,
) -> list[np.ndarray]:
    """The bytes that a function finds in each entry. They are stored beside it, under `key`.

    `scanner` makes that function, if any entry still needs it.
    """
    by_unit = {entry.unit: entry for entry in entries}
    names = {unit: f"{digest([unit.name, key])[:32]}.matches" for unit in by_unit}
    files = ((unit, by_unit[unit].cache.open(name)) for unit, name in names.items())
    found = {unit: _found_in(file) for unit, file in files if file}
    for unit in found:
        by_unit[unit].cache.mark_used([names[unit]])
    if missing := _missing(by_unit, found, engine):
        work = functools.partial(_scan_entry, scanner(), by_unit, names)
        with engine.run(
            work, missing, title, lambda unit, _: by_unit[unit].summary.tokens
        ) as finished:
            found.update(finished)
        entries[0].cache.remove_partial_files({names[unit] for unit in missing})
    return [found[entry.unit] for entry in entries]


def _missing(
    units: Iterable[EntryUnit], found: dict[EntryUnit, T], engine: Engine
) -> list[EntryUnit]:
    missing = [unit for unit in units if unit not in found]
    if missing and engine.rank is not None:
        raise TokpackError(
            f"Entries of the token cache are missing ({len(missing):,} of "
            f"{len(missing) + len(found):,}). Run `tokpack tokenize` with this recipe first, with the "
            f"same {named('token_cache')} on every rank."
        )
    return missing


def _make(parts: Sequence[Part], cache: TokenCache, unit: EntryUnit) -> Any:
    """Tokenize an entry, unless another build has done so meanwhile."""
    return summary_of(cache.open(unit.name) or tokenize(parts[unit.part], unit, cache))


def _scan_entry(
    find: Callable[[Entry], np.ndarray],
    entries: dict[EntryUnit, Entry],
    names: dict[EntryUnit, str],
    unit: EntryUnit,
) -> np.ndarray:
    with (entry := entries[unit]).part.in_errors():
        arrays, metadata = {"found": find(entry).view(np.uint8)}, {"source": entry.sources[0].label}
    return _found_in(
        entry.cache.store(names[unit], lambda file: write_tail(file, arrays, metadata))
    )


def _found_in(file: CacheFile) -> np.ndarray:
    return file.array("found", np.uint8).copy()  # A map would keep its file open.


def _filter_warnings(part: Part, unit: EntryUnit) -> Ledger:
    """An entry depends on no other file, so its split's filters are checked apart from it."""
    ledger = Ledger()
    if unit.index == 0:
        with part.in_errors():
            check_filter_columns(part.input, unit.origin, part.columns, ledger)
    return ledger


def entry_units(parts: Sequence[Part]) -> list[EntryUnit]:
    units = []
    for number, part in enumerate(parts):
        settings = _settings(part)
        with part.in_errors():
            plan = plan_units(part.input, part.columns, by_file=True)
            for unit in (unit for split in plan.values() for unit in split):
                extents = zip(part.sources(unit), unit.extents, strict=True)
                read = [
                    [s.content_key(e.start, e.stop, part.columns), e.start, e.stop]
                    for s, e in extents
                ]
                name = f"{digest([settings, read, unit.skip, unit.records])[:32]}.tokens"
                fields = {f.name: getattr(unit, f.name) for f in dataclasses.fields(unit)}
                units.append(EntryUnit(**fields, part=number, name=name))
    return units


def _settings(part: Part) -> str:
    """A hash of all that makes a part's documents of its files."""
    reading = {k: v for k, v in part.input.options.recorded().items() if k not in _NOT_IN_KEYS}
    return digest(
        [
            LAYOUT,
            ROWS_VERSION,
            version_of("tokpack"),
            reading,
            part.split_by,
            part.encoding.settings(),
        ]
    )
