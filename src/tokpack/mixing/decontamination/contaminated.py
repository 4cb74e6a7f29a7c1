"""Skip the documents of train that hold a run of the evaluation data, and say what they matched."""

import functools
from collections import Counter

import numpy as np

from tokpack.core.errors import shorten
from tokpack.core.ledger import URGENT, Ledger
from tokpack.engines.engine import Engine
from tokpack.mixing.cache.entries import PLACE, Entry, placed, record_keys
from tokpack.mixing.cache.fill import scan
from tokpack.mixing.decontamination.evaluation import Evaluation
from tokpack.mixing.decontamination.ngram_index import NgramIndex
from tokpack.mixing.decontamination.rule import Rule
from tokpack.mixing.decontamination.words import BREAK
from tokpack.mixing.index import Index
from tokpack.mixing.selection import Selection

# A record, with the first run that it holds.
_MATCH = np.dtype([*PLACE, ("run", "<i8")])
_MOST_LISTED = 1000
_MOST_QUOTED = 3


def skip_contaminated(selection: Selection, evaluation: Evaluation, engine: Engine) -> Selection:
    index, runs = selection.index, [np.empty((2, 0), np.int64)]
    for number, matches in find_matches(index.entries, evaluation, engine).items():
        ours, theirs = _keys(index.entries[number].rows()), _keys(matches)
        which = np.flatnonzero(np.isin(ours, theirs))
        runs.append(
            np.stack(
                [index.starts[number] + which, matches["run"][theirs.searchsorted(ours[which])]]
            )
        )
    found, is_used = np.concatenate(runs, 1), selection.is_used_in("train")
    documents, matched = found[:, is_used[found[0]]]
    ledger = Ledger.total([evaluation.unchecked(), _report(index, evaluation, documents, matched)])
    for number, part in enumerate(index.parts):
        own = index.in_part(number)
        skipped, count = (
            matched[slice(*documents.searchsorted([own.start, own.stop]))],
            is_used[own].sum(),
        )
        if 20 * len(skipped) > count:
            whose = f"the part {part.name!r}" if part.name else "the documents"
            ledger.examples[f"{URGENT}{number}"] = (
                f"decontamination skipped {len(skipped) / count:.1%} of {whose}, so check that these "
                f"shared words are no boilerplate: {_quoted(evaluation, skipped)}"
            )
    return selection.skipping(documents, "contaminated").with_finding("train", ledger)


def find_matches(
    entries: list[Entry], evaluation: Evaluation, engine: Engine
) -> dict[int, np.ndarray]:
    """The records of each entry of train that hold a run, under the entry's number."""
    own = {number: entry for number, entry in enumerate(entries) if entry.unit.split == "train"}
    found = scan(
        list(own.values()),
        evaluation.key,
        lambda: functools.partial(_matches, evaluation.index, evaluation.rule),
        engine,
        "Decontaminating",
    )
    return {number: some.view(_MATCH) for number, some in zip(own, found, strict=True) if len(some)}


def _matches(index: NgramIndex, rule: Rule, entry: Entry) -> np.ndarray:
    """Find the records that hold a run. The input is read again, since ids need not spell it."""
    found = [np.empty(0, _MATCH)]
    for records, places in entry.unit.batches(entry.part, Ledger()):
        texts = rule.texts(entry.part, records)
        words = rule.words([text for some in texts for text in some]).hashes()
        starts, runs = index.find(words)
        if len(starts):
            owners = np.repeat(np.arange(len(texts)), list(map(len, texts)))
            owners = owners[np.flatnonzero(words == BREAK).searchsorted(starts)]
            owners, firsts = np.unique(owners, return_index=True)
            found.append(placed(_MATCH, places[owners]))
            found[-1]["run"] = runs[firsts]
    return np.concatenate(found)


def _keys(rows: np.ndarray) -> np.ndarray:
    return record_keys(rows["source"], rows["record"])


def _report(
    index: Index, evaluation: Evaluation, documents: np.ndarray, runs: np.ndarray
) -> Ledger:
    """Say what matched. The evaluation data's words go only into the warning, which is not published."""
    ledger, records = Ledger(), evaluation.records_of(runs).tolist()
    most = sorted(Counter(records).items(), key=lambda item: (-item[1], item[0]))[:10]
    ledger.details["most_matched"] = [evaluation.place(r) | {"documents": n} for r, n in most]
    for document, record in zip(documents[:_MOST_LISTED].tolist(), records, strict=False):
        entry, source, number = index.locate(document)
        place = {"part": entry.part.name, "source": entry.sources[source].name, "record": number}
        ledger.contaminated.append(place | {"matched": evaluation.place(record)})
    if most:
        ledger.examples["most matched"] = (
            f"the words that matched most are {_quoted(evaluation, runs)}"
        )
    return ledger


def _quoted(evaluation: Evaluation, runs: np.ndarray) -> str:
    most = Counter(runs.tolist()).most_common(_MOST_QUOTED)
    return ", ".join(
        f"{shorten(evaluation.quotation(run), 120)} ({count:,})" for run, count in most
    )
