"""Find a recipe's sources and evaluation files, and give each part its loaded encoding."""

import dataclasses
import functools
from collections.abc import Iterator, Sequence
from itertools import chain, islice
from typing import Any, cast

import pyarrow as pa

from tokpack.chat.conversations import Note
from tokpack.chat.encoding import ChatEncoding, Rewrite
from tokpack.chat.kept_columns import kept_schema
from tokpack.core.errors import TokpackError, named, option_context, shorten
from tokpack.core.hashing import digest
from tokpack.core.ledger import Ledger
from tokpack.documents.part import in_part
from tokpack.documents.pretokenized import choose_tokenizer
from tokpack.formats.built_folder import stored_reference
from tokpack.formats.manifest import MANIFEST
from tokpack.identity.fingerprint import DECONTAMINATED_BY
from tokpack.mixing.decontamination.evaluation_files import content_hashes, find_files
from tokpack.mixing.decontamination.rule import RULE
from tokpack.mixing.groups import group_columns
from tokpack.mixing.parts import MixPart, split_names
from tokpack.planning.corpus import Corpus
from tokpack.planning.cut_inputs import INDIRECT_SOURCES, indirect_sources
from tokpack.planning.resolved import Resolved
from tokpack.planning.stage import EARLIER_STAGES, Stage, about_stage
from tokpack.processors.scaffold import Scaffold
from tokpack.processors.scaffold.options import ScaffoldOptions
from tokpack.processors.scaffold.outline import InvalidAnswer
from tokpack.processors.scaffold.processor import invalid_remedy
from tokpack.recipes.chat import PackedChatRecipe
from tokpack.recipes.documents import DocumentRecipe
from tokpack.recipes.parts import PartOptions
from tokpack.sources.inputs import Input, Sources
from tokpack.sources.records import Records
from tokpack.sources.source import BadRecord, Source
from tokpack.sources.units import plan_units
from tokpack.tokenizing.tokenizer import Tokenizer

_BATCHES_FOR_TYPES = 32


def load_corpus(recipe: DocumentRecipe, stages: Sequence[Stage]) -> Corpus:
    mixing = recipe.mixing
    inputs = list(map(_find_input, recipe.parts))
    sources = Sources(_joined(inputs), None if mixing.mix else inputs[0].hub)
    tokenizer = choose_tokenizer(
        recipe.encoding, "tokenizer" in recipe.given or bool(stages), sources
    )
    for stage in stages:
        _check_tokenizer(stage, tokenizer)
    parts = [_part(*pair, tokenizer) for pair in zip(recipe.parts, inputs, strict=True)]
    scaffold, rewrite = _scaffold(recipe, tokenizer)
    kept = _kept_schema(recipe, parts)
    parts = [_with_chat_fields(part, rewrite, kept) for part in parts]
    with option_context("decontaminate"):
        evaluation = (
            find_files(mixing.decontaminate, recipe.input) if mixing.decontaminate else None
        )
    pinned = [stage.origin for stage in stages if isinstance(stage.origin, Resolved)]
    record = _for_later_stages(recipe, parts, evaluation, stages)
    record |= {INDIRECT_SOURCES: indirect} if (indirect := indirect_sources(sources)) else {}
    return Corpus(
        schema=pa.schema([*recipe.packing.schema, *(kept or []), *mixing.origin_columns]),
        row_length=recipe.packing.seq_len or 1024,
        keeps_short_rows=getattr(recipe.packing, "short_rows", None) == "keep",
        splits=split_names(parts),
        sources=sources,
        other_sources=[*(evaluation or ()), *chain(*(own.all_sources for own in pinned))],
        input_version=_input_version(sources, evaluation, stages),
        tokenizer=tokenizer,
        vocab_size=tokenizer.size,
        steps=(scaffold,) if scaffold else (),
        options=_described_inputs(recipe, inputs, evaluation, stages),
        record=record | _templates(recipe, parts),
        stage_folders=[stage.built.folder.url for stage in stages if stage.built],
        stage_versions=[str(stage.checksum) for stage in stages],
        recipe=recipe,
        parts=parts,
        evaluation=evaluation,
        stages=stages,
    )


def _find_input(part: PartOptions) -> Input:
    with option_context(*(("mix", part.name) if part.name else ["data_files"])), in_part(part.name):
        return part.input.find()


def _joined(inputs: list[Input]) -> dict[str, list[Source]]:
    splits: dict[str, list[Source]] = {}
    for split, sources in chain.from_iterable(input.splits.items() for input in inputs):
        splits.setdefault(split, []).extend(sources)
    return splits


def _check_tokenizer(stage: Stage, ours: Tokenizer) -> None:
    """A later stage may add special tokens and a template, as an instruct model's tokenizer does."""
    if (theirs := stage.record["tokenizer"])["sha256"] == ours.fingerprint:
        return
    with about_stage(stage.label):
        if isinstance(stage.origin, Resolved):
            before = cast(Corpus, stage.origin.content).tokenizer.reference()
        else:
            before = stored_reference(stage.origin.folder)
        if before.get_vocab(False) != ours.reference().get_vocab(False):
            raise TokpackError(
                f"Its tokenizer, {theirs['name']}, differs from {ours.name}. Leave out "
                f"{named('tokenizer')}, or give one with the same vocabulary."
            )


def _part(given: PartOptions, input: Input, tokenizer: Tokenizer) -> MixPart:
    encoding = dataclasses.replace(given.encoding, tokenizer=tokenizer)
    return MixPart(input, encoding, given.name, given.options.split_by, options=given.options)


def _scaffold(
    recipe: DocumentRecipe, tokenizer: Tokenizer
) -> tuple[Scaffold, Rewrite] | tuple[None, None]:
    """What a `schema` adds: `Scaffold` on the rows, and the normalizing of answers before that."""
    if not (isinstance(recipe, PackedChatRecipe) and (schema := recipe.scaffold.schema)):
        return None, None
    options = {name: getattr(recipe.scaffold, name) for name in ScaffoldOptions.declared()}
    scaffold, removed = Scaffold(tokenizer, **options), (schema.fill_token, *schema.remove)
    return scaffold, Rewrite(functools.partial(_normalized, scaffold), scaffold.settings(), removed)


def _kept_schema(recipe: DocumentRecipe, parts: list[MixPart]) -> pa.Schema | None:
    """The types of `keep_columns`, which the first records of each part show."""
    if not (isinstance(recipe, PackedChatRecipe) and recipe.encoding.keep_columns):
        return None

    def first_batches(part: MixPart) -> Iterator[Records]:
        units = chain.from_iterable(plan_units(part.input, part.columns).values())
        batches = (records for unit in units for records in part.records(unit, Ledger()))
        return islice(batches, _BATCHES_FOR_TYPES)

    return kept_schema(recipe.encoding.keep_columns, chain.from_iterable(map(first_batches, parts)))


def _with_chat_fields(part: MixPart, rewrite: Rewrite | None, kept: pa.Schema | None) -> MixPart:
    if not (isinstance(part.encoding, ChatEncoding) and (rewrite or kept)):
        return part
    encoding = dataclasses.replace(part.encoding, rewrite=rewrite, kept=kept)
    return dataclasses.replace(part, encoding=encoding)


def _normalized(scaffold: Scaffold, answer: str, note: Note) -> str:
    try:
        return scaffold._normalize(answer, note)
    except InvalidAnswer as error:
        raise BadRecord(
            f"has the answer {shorten(answer, 40)}, which {error}. {invalid_remedy()}"
        ) from None


def _input_version(sources: Sources, evaluation: Input | None, stages: Sequence[Stage]) -> str:
    own = digest([sources.describe(), evaluation.describe()] if evaluation else sources.describe())
    earlier = [stage.record["sources_fingerprint"] for stage in stages]
    return digest([own, earlier]) if earlier else own


def _described_inputs(
    recipe: DocumentRecipe, inputs: list[Input], evaluation: Input | None, stages: Sequence[Stage]
) -> dict[str, Any]:
    """What the provenance holds instead of the options that name files."""
    # A list, since the parts' order counts.
    mix = [
        part.describe(recipe.mixing)
        | {"hub": input.hub, "sources": {split: len(own) for split, own in input.splits.items()}}
        for part, input in zip(recipe.parts, inputs, strict=True)
        if part.name
    ]
    files = [{"name": source.name, "size": source.size} for source in evaluation or ()]
    own: dict[str, Any] = {
        "mix": mix,
        "decontaminate": files,
        "after": [stage.fingerprint for stage in stages],
    }
    if recipe.mixing.after_state:
        own["after_state"] = [{"stage": s.fingerprint, **s.stop} for s in stages if s.stop]
    return {name: value for name, value in own.items() if value}


def _for_later_stages(
    recipe: DocumentRecipe, parts: list[MixPart], evaluation: Input | None, stages: Sequence[Stage]
) -> dict[str, Any]:
    """What the provenance holds so that a later stage needs nothing but the folder."""
    if "after" not in recipe.declared():
        return {}
    earlier = [column for stage in stages for column in stage.group_columns]
    record: dict[str, Any] = {MANIFEST: {"groups": group_columns(parts, earlier)}}
    if evaluation:
        record |= {DECONTAMINATED_BY: RULE.name, "evaluation_sha256": content_hashes(evaluation)}
    return record | ({EARLIER_STAGES: [stage.describe() for stage in stages]} if stages else {})


def _templates(recipe: DocumentRecipe, parts: list[MixPart]) -> dict[str, str]:
    """The hash of the parts' chat templates. One that is missing or broken is refused."""
    digests = []
    for given, part in zip(recipe.parts, parts, strict=True):
        if isinstance(part.encoding, ChatEncoding):
            with option_context(*given.keys("builder")), part.in_errors():
                part.encoding.check_template()
            digests.append(part.encoding.template_digest)
    if len(set(digests)) > 1:
        digests = [digest(digests)]
    return {"chat_template_sha256": digests[0]} if digests else {}
