"""A recipe's processors, run one after another on a unit's tables."""

import json
from collections import Counter
from collections.abc import Iterable, Iterator, Sequence
from typing import Any

import pyarrow as pa

from tokpack.core.errors import TokpackError, first_line
from tokpack.core.ledger import Ledger
from tokpack.core.ragged import same_rows
from tokpack.engines.unit import Unit
from tokpack.identity.user_code import CodeHash, hash_code, keeps_state
from tokpack.processors.function import MapFunction
from tokpack.processors.processor import Processor, apply_processor, name_of

_LEDGER_KEYS = {*Ledger().as_dict(), "parts", "most_matched"}


def code_of(step: Processor) -> CodeHash | None:
    """A user's processor is also known by its code, and by all that the code can read."""
    if isinstance(step, MapFunction):
        return hash_code(step.function)
    return None if type(step).__module__.startswith("tokpack.") else hash_code(step)


def describe(step: Processor) -> dict[str, Any]:
    """Its entry in the provenance."""
    try:
        entry = {"name": name_of(step), "settings": json.loads(json.dumps(step.settings()))}
    except TypeError as error:
        raise TokpackError(
            f"A processor's settings cannot be recorded ({first_line(error)}). "
            "Override its settings() to return JSON values."
        ) from error
    return entry | ({"code": code.digest} if (code := code_of(step)) else {})


def process(
    steps: Sequence[Processor], tables: Iterable[pa.Table], unit: Unit, ledger: Ledger
) -> Iterator[pa.Table]:
    first_row, before = 0, list(map(code_of, steps))
    first: tuple[pa.Table, pa.Table] | None = None
    for packed in tables:
        place = f"the batch from row {first_row} of unit {unit.index} of {unit.split}"
        table = _run_steps(steps, packed, ledger.counts, place)
        first, first_row = first or (packed, table), first_row + len(table)
        yield table
    # Each worker has its own copy of any state, which is harmless only if no row shows it.
    changed = [name_of(s) for s, code in zip(steps, before, strict=True) if code_of(s) != code]
    if changed and first:
        if not same_rows(_run_steps(steps, first[0], Counter(), "a repeated batch"), first[1]):
            raise TokpackError(
                f"{changed[0]} gave other values for the same rows, so the result would depend "
                "on the workers. A processor must keep no state between batches, such as a "
                "counter or a random generator: do that with .map on the built rows."
            )
        ledger.examples["a processor's state"] = keeps_state(changed[0])


def _run_steps(
    steps: Sequence[Processor], table: pa.Table, totals: Counter[str], place: str
) -> pa.Table:
    counts: Counter[str] = Counter()
    try:
        for step in steps:
            table = apply_processor(step, table, counts)
    except TokpackError as error:
        raise TokpackError(f"{error} (This is in {place}.)") from error
    if reserved := counts.keys() & _LEDGER_KEYS:
        raise TokpackError(f"A processor counts {min(reserved)!r}, a ledger's own. Rename it.")
    totals.update(counts)
    return table
