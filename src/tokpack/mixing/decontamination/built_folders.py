"""What a built folder holds out, as evaluation data: the texts that its ids spell."""

from collections import Counter
from collections.abc import Iterator
from itertools import groupby

import numpy as np

from tokpack.core.errors import TokpackError, named
from tokpack.core.ragged import Ragged
from tokpack.documents.pretokenized import decoded
from tokpack.formats.built_folder import Built, stored_tokenizer
from tokpack.sources.built import files_by_split
from tokpack.sources.inputs import InputOptions
from tokpack.sources.token_files import TokenFile


def held_out_files(pattern: str, given: InputOptions) -> list[str]:
    """The files of a built folder's splits other than train. Any other pattern stays as it is."""
    if not (built := given.file_finder().built_at(pattern)):
        return [pattern]
    splits = files_by_split(built)
    if not (urls := [url for split in splits if split != "train" for url in splits[split]]):
        raise TokpackError(
            f"{built.folder.label} has no split other than train, so it holds nothing out. Give "
            f"{named('decontaminate')} the evaluation data's own files."
        )
    return urls


def decoded_texts(file: TokenFile, built: Built) -> Iterator[list[str]]:
    """For each document, the texts between its special tokens."""
    if not (tokenizer := stored_tokenizer(built.folder, built.provenance)):
        raise TokpackError(f"{built.folder.label} has no tokenizer, so its ids spell no text.")
    eos_id, has_eos = file.eos_id(None), built.provenance["recipe"].get("doc_eos")
    rest = Ragged(np.empty(0, np.int32), np.zeros(1, np.int64))
    chats: list[list[str]] = []
    prompts: set[str] = set()  # What comes before each chat's first answer.
    for segment in file.segments(file.size + 1):
        for documents, _ in file.documents(segment.start, segment.stop, eos_id):
            ids = documents.ids.with_values(documents.ids.values.astype(np.int32))
            if documents.loss_mask is not None:
                chats += decoded(tokenizer, ids)
                prompts.update(
                    map("\n".join, decoded(tokenizer, _prompts(ids, documents.loss_mask)))
                )
                continue
            if has_eos and len(ids):
                # A piece that a row's end cut off goes on in the next, perhaps in the next batch.
                ids, rest = Ragged.concat([rest, ids]), ids.take(np.array([len(ids) - 1]))
                rest = rest.take(np.flatnonzero(rest.values[-1:] != eos_id))
                ends = np.flatnonzero(ids.values == eos_id) + 1
                ids = Ragged(ids.values, np.unique([0, *ends, len(ids.values)]))
            yield from decoded(tokenizer, ids)
    yield from _without_shared_lines(chats, prompts)


def _prompts(ids: Ragged, is_supervised: Ragged) -> Ragged:
    labelled = np.append(np.flatnonzero(is_supervised.values), len(ids.values))
    starts = ids.offsets[:-1]
    stops = np.minimum(labelled[labelled.searchsorted(starts)], ids.offsets[1:])
    edges = np.append(np.stack([starts, stops], 1), len(ids.values))
    return Ragged(ids.values, edges).take(2 * np.arange(len(ids)))


def _without_shared_lines(chats: list[list[str]], prompts: set[str]) -> Iterator[list[str]]:
    """Drop the lines that a tenth of all prompts share, such as a system turn, which train has too."""
    counts = Counter(line for prompt in prompts for line in set(prompt.splitlines()))
    shared = {line for line, count in counts.items() if line and count > max(len(prompts) / 10, 1)}
    for chat in chats:
        runs = (run for text in chat for run in groupby(text.splitlines(), shared.__contains__))
        yield ["\n".join(lines) for is_shared, lines in runs if not is_shared]
