"""What the earlier stages of a run did with each document of a later one, read from their manifests.

A text is known by its ids, token by token. A chat is known by its content, and counts as often as its
most drawn sample. So does a text whose ids have changed, since its tokens' positions say nothing then.

A chunk of a manifest is held at a time, so memory goes by the later stage's documents, however long the run.
"""

from collections import Counter
from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass

import numpy as np

from tokpack.core.errors import named
from tokpack.core.ledger import Ledger
from tokpack.core.ragged import offsets_of, ranges
from tokpack.engines.engine import Engine
from tokpack.formats.manifest import PIECE, Manifest, Pieces
from tokpack.mixing.coverage import Coverage
from tokpack.mixing.earlier_stages import HELD_OUT, TRAINED, keep_groups, skip_in_other_parts
from tokpack.mixing.index import Index
from tokpack.mixing.order import later_copies, repeats_in
from tokpack.mixing.seen import Runs, Seen
from tokpack.mixing.selection import Selection

# Gives a stage's manifests, each with how often the run took the row of each of its pieces.
ReadStage = Callable[[], Iterable[tuple[Manifest, np.ndarray]]]
_FOUND_AT_A_TIME = 2**16
_MOST_COUNTED = 2**16 - 1


class _Hashes:
    """The distinct values of one column of the index. A value's slot is its index among them."""

    def __init__(self, index: Index, column: str) -> None:
        values = index.column(column)
        values.sort()
        self._values = values[np.append(len(values) > 0, values[1:] != values[:-1])[: len(values)]]
        del values
        self.slots = np.empty(len(index), np.uint32)  # That of each document.
        for number, entry in enumerate(index.entries):
            slots, hashes = self.slots[index.in_entry(number)], entry.rows()[column]
            for first in range(0, len(slots), _FOUND_AT_A_TIME):
                some = slice(first, first + _FOUND_AT_A_TIME)
                slots[some] = self.find(hashes[some])
        # The last slot is for the hashes that no document has.
        self.sides = np.zeros(len(self._values) + 1, np.uint8)

    def find(self, hashes: np.ndarray) -> np.ndarray:
        order, slots = np.argsort(hashes), np.full(len(hashes), len(self._values), np.uint32)
        if len(self._values):
            ordered = hashes[order]  # In order, the search is far faster.
            found = self._values.searchsorted(ordered)
            is_there = self._values.take(found, mode="clip") == ordered
            slots[order[is_there]] = found[is_there]
        return slots


@dataclass(frozen=True)
class History:
    index: Index
    group_columns: Sequence[str]  # The values of `validation_by` in the earlier stages.
    sides: np.ndarray  # For each document, whether it was `TRAINED` on and whether `HELD_OUT`.
    groups: dict[int, np.ndarray]  # The distinct groups of each of those two sides.
    ids_slots: np.ndarray  # For each document, a number that its copies share.
    content_slots: np.ndarray
    coverage: Coverage  # By `ids_slots`.
    whole_counts: np.ndarray  # By `content_slots`, for the pieces that `coverage` does not hold.
    # The slots of the contents that may have been trained in part, and the tokens that were.
    trained_tokens: tuple[np.ndarray, np.ndarray]

    @classmethod
    def read(
        cls, index: Index, stages: Sequence[ReadStage], group_columns: Sequence[str]
    ) -> "History":
        ids, contents = _Hashes(index, "bare_ids_hash"), _Hashes(index, "manifest_content")
        no_ids, no_content = len(ids.sides) - 1, len(contents.sides) - 1
        is_chat = np.zeros(no_content + 1, bool)
        is_chat[contents.slots[_chats(index)]] = True
        coverage, whole_counts = Coverage(no_ids), np.zeros(no_content, np.uint16)
        groups = {side: [np.empty(0, np.uint64)] for side in (TRAINED, HELD_OUT)}
        trained_tokens, may_be_partial = np.zeros(no_content, np.uint32), np.zeros(no_content, bool)
        for stage in stages:
            by_content: _MostDrawn | None = None
            for manifest, times in stage():
                side = TRAINED if manifest.split == "train" else HELD_OUT
                groups[side].append(manifest.groups)
                records, times = manifest.records[times > 0], times[times > 0]
                of_ids, of_content = ids.find(records["ids"]), contents.find(records["content"])
                ids.sides[of_ids] |= side
                contents.sides[of_content] |= side
                if side == HELD_OUT:
                    continue
                is_text = (of_ids < no_ids) & ~is_chat[of_content]
                coverage.add(of_ids[is_text], Pieces.of(records[is_text]), times[is_text])
                if (own := ~is_text & (of_content < no_content)).any():
                    slots, pieces = of_content[own], Pieces.of(records[own])
                    by_content = by_content or _MostDrawn(no_content)
                    by_content.add(slots, records[own], times[own])
                    np.add.at(
                        trained_tokens, slots, (pieces.lengths * times[own]).astype(np.uint32)
                    )
                    is_cut = ~(pieces.are_first & pieces.are_last)
                    may_be_partial[slots[is_cut | (of_ids[own] < no_ids)]] = True
            if by_content:
                by_content.add_to(whole_counts)
        return cls(
            index,
            group_columns,
            ids.sides[ids.slots] | contents.sides[contents.slots],
            {side: np.unique(np.concatenate(own)) for side, own in groups.items()},
            ids.slots,
            contents.slots,
            coverage,
            whole_counts,
            (np.flatnonzero(may_be_partial).astype(np.uint32), trained_tokens[may_be_partial]),
        )

    def keep_groups(self, selection: Selection, engine: Engine) -> Selection:
        return keep_groups(selection, self.group_columns, self.groups, self.sides, engine)

    def skip_in_other_parts(self, selection: Selection) -> Selection:
        return skip_in_other_parts(selection, self.ids_slots, self.content_slots)

    def seen(self, is_used: np.ndarray, tokens: np.ndarray) -> Seen:
        """`tokens` are those of each document that would reach a row."""
        by_ids, by_content = self.copies(is_used)
        whole = by_content.shares(self.whole_counts)
        del by_content  # This is planning's peak of memory, so nothing is held longer than needed.
        left_out = self._tokens_left_out(whole, tokens)
        counts = np.minimum(by_ids.shares(self.coverage.highest()) + whole, _MOST_COUNTED)
        counts = counts.astype(np.uint16)
        runs = self._runs(is_used)
        shares = by_ids.share(runs.documents, runs.counts) + whole[runs.documents]
        del by_ids, whole
        runs = runs._replace(counts=np.minimum(shares, _MOST_COUNTED))
        ends = np.maximum(runs.starts, np.minimum(runs.stops, tokens[runs.documents]))
        left_out += (runs.stops - ends)[runs.counts == 0].sum()  # What `overflow` removes.
        runs = runs._replace(stops=ends).only(runs.starts < ends)
        counts[runs.documents] = 0  # Its most trained token may be one that it no longer has.
        np.maximum.at(counts, runs.documents, runs.counts.astype(np.uint16))
        is_behind = runs.counts < counts[runs.documents]
        is_chat = _chats(self.index)[runs.documents]
        left_out += (runs.stops - runs.starts)[is_behind & is_chat].sum()
        runs = runs.only(np.isin(runs.documents, runs.documents[is_behind & ~is_chat]))
        return Seen.of(counts, runs, _ledger_of(int(left_out)))

    def copies(self, is_used: np.ndarray) -> tuple["Copies", "Copies"]:
        """The used documents that have the same ids, and those that have the same content."""
        each, firsts = np.ones(is_used.sum(), bool), self.index.first_samples(is_used)
        by_ids = Copies(self.ids_slots, is_used, each, self.ids_slots)
        return by_ids, Copies(self.content_slots, is_used, firsts, self.ids_slots)

    def _runs(self, is_used: np.ndarray) -> Runs:
        """Cut each document whose tokens were not all trained equally often at the steps of that count."""
        slots, positions, counts = self.coverage.steps()
        has_steps = np.zeros(len(self.coverage.first_counts), bool)
        has_steps[slots] = True
        documents = np.flatnonzero(has_steps[self.ids_slots] & is_used)
        own = self.ids_slots[documents]
        firsts = slots.searchsorted(own)
        sizes = slots.searchsorted(own, "right") - firsts + 1
        documents, edges = np.repeat(documents, sizes), offsets_of(sizes)
        steps = ranges(firsts - 1, sizes)
        starts, counts = positions[steps] + self.index.column("has_bos")[documents], counts[steps]
        starts[edges[:-1]], counts[edges[:-1]] = 0, self.coverage.first_counts[own]
        stops = np.roll(starts, -1)
        stops[edges[1:] - 1] = 2**32
        stops = np.minimum(stops, self.index.column("length")[documents])
        return Runs(documents, starts, stops, counts).only(starts < stops)

    def _tokens_left_out(self, whole: np.ndarray, tokens: np.ndarray) -> int:
        """The tokens that count as seen only because others of their chat were."""
        slots, trained = self.trained_tokens
        if not len(slots):
            return 0
        counted = np.zeros(len(self.whole_counts), np.uint32)
        np.add.at(counted, self.content_slots, whole * tokens)
        return int((np.maximum(counted[slots], trained) - trained).sum(dtype=np.int64))


class Copies:
    """Equal documents divide their count. Of three that were trained on twice, the last is unseen."""

    def __init__(
        self, slots: np.ndarray, is_used: np.ndarray, opens: np.ndarray, ids_slots: np.ndarray
    ) -> None:
        """`opens` tells for each used document whether it is a copy, or else one more sample of one."""
        self.slots, self.is_used, is_copy = slots, is_used, is_used.copy()
        is_copy[is_used] = opens
        self.numbers = np.zeros(slots.max(initial=0) + 1, np.uint32)  # The copies in each slot.
        np.add.at(self.numbers, slots[is_copy], np.uint32(1))
        repeated = np.flatnonzero(is_copy & (self.numbers > 1)[slots])
        # Chats with other tools have one content, and it is not known which was trained on.
        pairs = np.unique(slots[repeated].astype(np.uint64) << np.uint64(32) | ids_slots[repeated])
        repeated = repeated[~np.isin(slots[repeated], repeats_in(pairs >> np.uint64(32)))]
        later, before = later_copies(slots[repeated])
        self.ranks = np.zeros(len(slots), np.min_scalar_type(before.max(initial=0)))
        self.ranks[repeated[later]] = before
        if not opens.all():
            self.ranks[is_used] = self.ranks[is_copy][opens.cumsum() - 1]

    def share(self, documents: np.ndarray | slice, counts: np.ndarray) -> np.ndarray:
        """These documents' shares of the counts of their slots."""
        copies = np.maximum(self.numbers[self.slots[documents]], 1)
        shares = counts + copies
        shares -= self.ranks[documents]
        shares -= 1
        return np.floor_divide(shares, copies, out=shares)

    def shares(self, counts: np.ndarray) -> np.ndarray:
        """Every document's share, from a count for each slot."""
        return self.share(slice(None), counts[self.slots]) * self.is_used


def _chats(index: Index) -> np.ndarray:
    return index.mask_of(part.encoding.HAS_LABELS for part in index.parts)


class _MostDrawn:
    """For each content, how often one stage trained on its most trained token."""

    def __init__(self, contents: int) -> None:
        # Most contents have one sample, which is counted at once. Only the others are held.
        self._first_samples, self._coverage = np.zeros(contents, np.uint32), Coverage(contents)
        self._others = [(np.empty(0, np.uint32), np.empty(0, PIECE), np.empty(0, np.uint32))]

    def add(self, slots: np.ndarray, records: np.ndarray, times: np.ndarray) -> None:
        samples, is_new = records["ids"].astype(np.uint32) | 1, self._first_samples[slots] == 0
        self._first_samples[slots[is_new]] = samples[is_new]
        own = self._first_samples[slots] == samples
        self._coverage.add(slots[own], Pieces.of(records[own]), times[own])
        self._others.append((slots[~own], records[~own], times[~own]))

    def add_to(self, counts: np.ndarray) -> None:
        slots, records, times = map(np.concatenate, zip(*self._others, strict=True))
        keys = records["ids"] ^ records["content"]
        _, firsts, samples = np.unique(keys, return_index=True, return_inverse=True)
        others, most = Coverage(len(firsts)), self._coverage.highest()
        others.add(samples, Pieces.of(records), times)
        np.maximum.at(most, slots[firsts], others.highest())
        counts[:] = np.minimum(counts + most, _MOST_COUNTED)


def _ledger_of(left_out: int) -> Ledger:
    name = "unseen_tokens_left_out"
    why = (
        "a document was trained in part, and its rest cannot be drawn, since it is a chat, is now "
        f"tokenized otherwise, or is removed by {named('overflow')}"
    )
    return Ledger(counts=Counter({name: left_out}), examples={name: why}) if left_out else Ledger()
