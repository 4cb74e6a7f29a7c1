"""`select_vocab`: count a corpus on the builders' path, and choose a vocabulary map from it.

A map has exactly K ids: the required ones, and then by counts. Ties go to the lower id.
"""

import functools
import sys
from collections.abc import Iterable, Iterator, Mapping
from dataclasses import replace
from fractions import Fraction
from typing import Any

import numpy as np
import orjson

from tokpack.core.errors import TokpackError, listing, named, warn
from tokpack.tokenizing.loading import DEFAULT_TOKENIZER
from tokpack.tokenizing.tokenizer import (
    Tokenizer,
    is_padding,
    overflows,
    tokens_fingerprint,
    tokens_of,
)
from tokpack.tokenizing.vocab_map import TOKENS_FILE, VocabMap, draft_targets
from tokpack.vocab.corpus import built_folder, count, with_rows_of
from tokpack.vocab.counts import Counts
from tokpack.vocab.coverage import measure_coverage
from tokpack.vocab.lossless_tokenizer import MergeTree, reduced_files
from tokpack.vocab.model import Model, read_model
from tokpack.vocab.options import VocabOptions
from tokpack.vocab.unicode_scripts import in_scripts

# INT4 kernels work on groups of this many rows.
_HEAD_MULTIPLE = 128
_OTHER_SIZES = 7


def select_vocab(source: Any = None, **options: Any) -> VocabMap:
    """Choose the `size` ids that serve a corpus best, and measure how much of it they cover.

    `source` is files or a dataset object, of texts, chats or built rows. It takes the builders' input,
    tokenizer and chat options, and those of `tokpack vocab`.

    >>> import datasets, tokpack
    >>> texts = datasets.Dataset.from_dict({"text": ["a b b", "a b c"]})
    >>> vocab = tokpack.select_vocab(texts, size=3, tokenizer="openai-community/gpt2")
    >>> vocab.ids.tolist(), vocab.coverage["documents"]
    ([64, 275, 50256], 0.5)
    """
    given = VocabOptions.from_keywords(_with_source(source, options))
    model = None if given.model is None else read_model(given.model, given.token)
    chosen = _resolved(given, model)
    tokenizer, selector = chosen.loaded_tokenizer, Selector(chosen, model)
    if chosen.size:
        selector.check_size(chosen.size)

    whole, held = count(chosen, max(selector.full, tokenizer.size))
    size = chosen.size or selector.size_at(chosen.miss_rate or 0, whole.counts)
    ((kept, filled),) = selector.choose([size], whole.counts)
    if filled:
        warn(
            f"{chosen.method} found no token for {filled:,} of the {size:,} slots. They were "
            "filled by output frequency, input frequency and lowest id. More text would use them better."
        )
    ids = np.flatnonzero(kept)
    coverage = measure_coverage(selector.choose, selector.other_sizes(), size, whole, held)
    made_for = {
        "name": tokenizer.name,
        "size": tokenizer.size,
        "tokens_sha256": tokens_fingerprint(tokenizer, tokenizer.size),
        **{f"{role}_id": token_id for role, token_id in tokenizer.role_ids.items()},
    }
    companions = {TOKENS_FILE: orjson.dumps(tokens_of(tokenizer))}
    if merges := selector.merges:
        coverage["extra_tokens"] = merges.extra_tokens(ids, whole.sample())
        companions |= {f"tokenizer/{k}": v for k, v in reduced_files(tokenizer, ids).items()}
    vocab = VocabMap(ids, selector.full)
    vocab.coverage, vocab._companions = coverage, companions
    vocab._info = {"method": chosen.method, "tokenizer": made_for}
    return vocab


def _with_source(source: Any, options: dict[str, Any]) -> dict[str, Any]:
    if source is None:
        return options
    if options.get("data_files") is not None or options.get("dataset") is not None:
        raise TokpackError(
            f"The source is given twice. Leave out {named('data_files')} and {named('dataset')}."
        )
    splits = source.values() if isinstance(source, Mapping) else [source]
    datasets = sys.modules.get("datasets")  # Whoever holds one of its objects has imported it.
    kinds = (datasets.Dataset, datasets.IterableDataset) if datasets else ()
    is_object = any(isinstance(split, kinds) for split in splits)
    return options | {"dataset" if is_object else "data_files": source}


def _resolved(options: VocabOptions, model: Model | None) -> VocabOptions:
    """The same options, with an output folder as its shards, and the tokenizer loaded."""
    if built := built_folder(options):
        options = with_rows_of(built, options)
    if options.tokenizer is None:
        if model and model.tokenizer is None:
            raise TokpackError(f"The model comes with no tokenizer. Set {named('tokenizer')}.")
        options = replace(options, tokenizer=model.tokenizer if model else DEFAULT_TOKENIZER)
    added_ids = options.loaded_tokenizer.added_ids
    if model and any(added_ids.get(token, 0) >= model.vocab_size for token in options.add_tokens):
        raise TokpackError(
            f"{named('add_tokens')} makes ids past the {model.vocab_size:,} of {model.name}. Resize "
            f"the model first, or leave out {named('model')}."
        )
    return replace(options, tokenizer=options.loaded_tokenizer)


class Selector:
    """Maps of any size from `smallest` to `largest`, as masks over the `full` vocabulary."""

    def __init__(self, options: VocabOptions, model: Model | None) -> None:
        self._options, tokenizer = options, options.loaded_tokenizer
        self.merges = MergeTree(tokenizer) if options.lossless else None
        self.full = model.vocab_size if model else tokenizer.size
        self._required = np.zeros(self.full, bool)
        self._required[self._required_ids(_special_ids(tokenizer, model))] = True
        self._is_excluded = np.zeros(self.full, bool)
        if options.scripts:
            self._is_excluded = ~in_scripts(tokenizer, options.scripts, self.full)
        self.smallest, self.largest = int(self._required.sum()), self.full - 1
        if self.merges:
            self.largest = min(self.largest, sum(map(self.merges.is_token, range(self.full))))

    def check_size(self, size: int) -> None:
        if size >= self.full:
            raise TokpackError(
                f"{named('size')} is {size:,}, which is not below the full vocabulary's "
                f"{self.full:,}. Lower it."
            )
        if size > self.largest:
            raise TokpackError(
                f"{named('size')} is {size:,}, but a lossless map can hold only the tokenizer's "
                f"{self.largest:,} tokens. Lower it."
            )
        if size < self.smallest:
            bytes_too = "bytes, merge ancestors, the template's tokens, " if self.merges else ""
            raise TokpackError(
                f"{named('size')} is {size:,}, but {self.smallest:,} ids are required "
                f"({bytes_too}special tokens, EOS ids, {named('keep')} and {named('d2t')}). Raise "
                f"it to at least {self.smallest:,}."
            )
        if size % _HEAD_MULTIPLE:
            warn(
                f"{named('size')} {size:,} is no multiple of {_HEAD_MULTIPLE}, which an INT4 head "
                "needs."
            )

    def size_at(self, miss_rate: float, counts: Counts) -> int:
        """The size left after dropping the rarest ids, whose counts sum to `miss_rate` of pairs."""
        allowed = int(Fraction(str(miss_rate)) * counts.documents)  # As floats, 0.29 * 100 < 29.
        dropped = np.cumsum(counts.needs[self._ranked(counts.needs)[::-1]])
        # Even where the inputs bring every token, a map has an id.
        return max(1, self.smallest + int(np.count_nonzero(dropped > allowed)))

    def other_sizes(self) -> list[int]:
        """The largest powers of two, whose coverage is shown beside the map's own."""
        powers = (2**n for n in range(self.largest.bit_length()))
        return [size for size in powers if size >= self.smallest][-_OTHER_SIZES:]

    def choose(self, sizes: Iterable[int], counts: Counts) -> Iterator[tuple[np.ndarray, int]]:
        """For each size, the map and the number of slots for which the method had no candidate."""
        method, outputs, inputs = self._options.method, counts.outputs, counts.inputs
        seen = self._ranked(counts.needs if method == "vocab_tailor" else outputs)
        for size in sizes:
            kept, slots = self._required.copy(), size - self.smallest
            if method == "input_aware":
                in_inputs_first = seen[np.argsort(inputs[seen] == 0, kind="stable")]
                left = self._take(kept, in_inputs_first, slots - slots // 10)
                neighbours = _neighbours(seen[kept[seen]], self._options.tolerance, self.full)
                left += self._take(kept, neighbours, slots // 10)
            else:
                left = self._take(kept, seen, slots)
            if left:
                free = np.flatnonzero(~kept)
                order = np.lexsort((-inputs[free], -outputs[free], self._is_excluded[free]))
                self._take(kept, free[order], left)
            yield kept, left

    def _ranked(self, scores: np.ndarray) -> np.ndarray:
        """The ids that have a score and can be chosen, best first."""
        seen = np.flatnonzero(~self._required & ~self._is_excluded & (scores[: self.full] > 0))
        return seen[np.argsort(-scores[seen], kind="stable")]

    def _take(self, kept: np.ndarray, candidates: np.ndarray, slots: int) -> int:
        """Fill slots with the first candidates that are not yet kept. Return the slots left."""
        candidates = candidates[~kept[candidates]]
        if self.merges:
            return self.merges.take(kept, candidates, slots)
        kept[candidates[:slots]] = True
        return max(0, slots - len(candidates))

    def _required_ids(self, special_ids: list[int]) -> list[int]:
        options, tokenizer = self._options, self._options.loaded_tokenizer
        if outside := [i for i in options.keep if i >= self.full]:
            raise TokpackError(
                f"{named('keep')} has the id {outside[0]}, but the ids end at {self.full - 1}."
            )
        ids = [*special_ids, *options.keep]
        if options.d2t is not None:
            ids += draft_targets(options.d2t, self.full).tolist()
        if not self.merges:
            return ids
        if unused := [i for i in ids if not self.merges.is_token(i)]:
            raise TokpackError(
                f"The id {unused[0]} is required, but {tokenizer.name} has no token for it, "
                f"so no tokenizer can hold it. Leave out that id, or {named('lossless')}."
            )
        ids += [i for i in tokenizer.template_tokens.values() if i < self.full]
        return list(self.merges.with_ancestors(ids + self.merges.byte_ids, self._required))


def _special_ids(tokenizer: Tokenizer, model: Model | None) -> list[int]:
    """The tokenizer's special ids and the model's EOS ids, if the head has rows for them."""
    if model is None:
        return tokenizer.special_ids
    sizes = (
        f"The tokenizer {tokenizer.name} has {tokenizer.size:,} tokens, and the model "
        f"{model.name} has {model.vocab_size:,}."
    )
    if overflows(tokenizer, model.vocab_size):
        raise TokpackError(f"{sizes} Set {named('tokenizer')} to the model's own.")
    if not is_padding(tokenizer.size, model.vocab_size):
        warn(f"{sizes} Check that they belong together.")
    ids = {*tokenizer.special_ids, *model.eos_ids}
    if unreachable := sorted(i for i in ids if not 0 <= i < model.vocab_size):
        warn(f"{model.name} has no row for the special ids {listing(unreachable)}: left out.")
    return sorted(ids.difference(unreachable))


def _neighbours(core: np.ndarray, tolerance: int, size: int) -> np.ndarray:
    """The ids within `tolerance` of a core id, those of the earliest core ids first."""
    ranks = np.full(size + 2 * tolerance, len(core), np.int32)
    ranks[core + tolerance] = np.arange(len(core))
    best = functools.reduce(np.minimum, (ranks[i : i + size] for i in range(2 * tolerance + 1)))
    near = np.flatnonzero(best < len(core))
    return near[np.argsort(best[near], kind="stable")]
