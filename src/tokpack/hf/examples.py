"""A user's builder script as input. Whichever hooks it overrides, its examples come this one way.

    data_files → _split_generators → gen_kwargs, in shards → _generate_examples → documents(path)

`RowBuilder` has a default for each hook, which leads on to the next.
"""

import copy
import functools
import inspect
from collections.abc import Callable, Iterable, Iterator, Mapping
from pathlib import Path
from typing import Any

import datasets

from tokpack.core.errors import TokpackError, listing, log, named, shorten
from tokpack.core.hashing import sha256
from tokpack.hf.attributes import (
    class_attributes,
    code_of,
    config_values,
    names_splits,
    own_attributes,
    own_hooks,
)
from tokpack.hf.downloads import Downloads
from tokpack.identity.user_code import CodeHash, hash_code, references_of
from tokpack.recipes.recipe import Script
from tokpack.sources.files import FileSource
from tokpack.sources.generated import FileOfScript, GeneratedSource, Generator
from tokpack.sources.inputs import InputOptions
from tokpack.sources.named_files import files_named
from tokpack.sources.source import BadRecord, Source

Files = Mapping[str, list[FileSource]]


def script_fields(
    builder: Any, options: Mapping[str, Any], downloads: Downloads, is_streaming: bool
) -> dict[str, Any]:
    """What a user's hooks add to the recipe."""
    cls, declared = type(builder), builder.RECIPE.declared()
    attributes = class_attributes(cls) | own_attributes(builder)
    # The hooks see the `info` of their examples, and the options that are in force.
    for_hooks = copy.copy(builder)
    for_hooks._resolved = for_hooks._plan = None
    vars(for_hooks).update({name: options[name] for name in attributes.keys() & options.keys()})
    for_hooks.info = builder._examples_info.copy()
    file = Path(inspect.getfile(inspect.unwrap(getattr(cls, own_hooks(cls)[0]))))
    content = sha256(file.read_bytes()) if file.is_file() else None  # A notebook has no file.
    values = [v for k, v in (attributes | config_values(builder)).items() if k not in declared]
    values.append(builder.config.data_dir if names_splits(cls) else None)
    return {
        "supplier": Hooks(for_hooks, downloads, is_streaming),
        "script": Script(cls.__name__, content, code_of(builder).digest, values),
    }


class Hooks:
    """Runs a script's hooks to find its sources."""

    def __init__(self, builder: Any, downloads: Downloads, is_streaming: bool) -> None:
        self._builder, self._downloads, self._is_streaming = builder, downloads, is_streaming
        self.names_splits = names_splits(type(builder))

    def sources(self, options: InputOptions, files: Files) -> dict[str, list[Source]]:
        # Hooks may set attributes, and each part of a mix has other files.
        builder = copy.copy(self._builder)
        builder.config, builder._input_options = copy.copy(builder.config), options
        urls = {split: [file.url for file in found] for split, found in files.items()}
        builder.config.data_files = datasets.data_files.DataFilesDict(urls) or None
        by_split, code = self._gen_kwargs(builder), code_of(builder)
        if self.names_splits:
            self._check_use(builder, files, by_split)
        sources, held = {}, own_attributes(builder)
        is_shared = self.names_splits and len(by_split) > 1
        shared_sets = references_of([type(builder), held, by_split]).empty_sets if is_shared else []
        for split, kwargs in by_split.items():
            generator = _Split(builder, split, kwargs, options.unit_bytes, shared_sets)
            sources[split] = self._sources_of(generator, split, kwargs, files, held)
            for source in sources[split] if code.unhashable else ():
                source.uncacheable_reason = code.uncacheable_reason(generator.name)
        return sources

    def _gen_kwargs(self, builder: Any) -> dict[str, dict[str, Any]]:
        if self._is_streaming:
            builder.dl_manager = datasets.StreamingDownloadManager(
                data_dir=builder.config.data_dir,
                download_config=self._downloads.download_config,
                base_path=builder.base_path,
            )
            try:
                return gen_kwargs_of(builder)
            except NotImplementedError:
                log.info(
                    "The script extracts an archive that cannot be streamed, so that is fetched whole."
                )
        builder.dl_manager = self._downloads
        return gen_kwargs_of(builder)

    def _sources_of(
        self, generator: Generator, split: str, kwargs: Any, files: Files, attributes: Any
    ) -> list[Source]:
        if not self.names_splits and files:
            return [FileOfScript(generator, shard, file) for shard, file in enumerate(files[split])]
        if not self.names_splits:
            return [GeneratedSource(generator, range(1), [], "documents", "the script")]
        fetched = list(self._downloads.downloaded_paths.values())
        given = [file for found in files.values() for file in found]
        read = files_named([kwargs, fetched], in_folders=False)
        label = f"the script's {split} split"
        source = GeneratedSource(generator, range(generator.shards), read, split, label)
        others = [
            v for name, v in attributes.items() if name not in self._builder.RECIPE.declared()
        ]
        source.depend_on(hash_code(None, kwargs), [*files_named([kwargs, fetched, others]), *given])
        return [source]

    def _check_use(self, builder: Any, files: Files, by_split: Any) -> None:
        urls = {file.url for found in files.values() for file in found}
        reads, unread = references_of(type(builder)).names, None
        if files and not (urls & references_of(by_split).texts or "data_files" in reads):
            unread = "data_files"
        elif builder.config.data_dir and not (files or reads & {"data_dir", "manual_dir"}):
            unread = "data_dir"
        if unread:
            raise TokpackError(
                f"{type(builder).__name__} names its own files, and would not read those of "
                f"{named(unread)}. Leave that out, or have _split_generators take them from "
                f"self.config.{unread}."
            )


def gen_kwargs_of(builder: Any) -> dict[str, dict[str, Any]]:
    """Run `_split_generators`, and return the `gen_kwargs` of each split."""
    name = type(builder).__name__
    try:
        splits = list(builder._split_generators(builder.dl_manager) or ())
    except FileNotFoundError as error:
        raise TokpackError(f"{name} cannot find its input: {error}") from error
    are_splits = all(isinstance(split, datasets.SplitGenerator) for split in splits)
    if not (splits and are_splits and len({split.name for split in splits}) == len(splits)):
        raise TokpackError(
            f"_split_generators of {name} returned {shorten(splits)}. Return a list with one "
            "datasets.SplitGenerator for each split."
        )
    return {str(split.name): dict(split.gen_kwargs or {}) for split in splits}


def shard_count(kwargs: Mapping[str, Any]) -> int:
    """As in `datasets`, the items of its lists are shards. Lists of different lengths make one."""
    lengths = {len(value) for value in kwargs.values() if isinstance(value, list)}
    return max(1, *lengths) if len(lengths) == 1 else 1


def of_shards(kwargs: Mapping[str, Any], shards: range) -> dict[str, Any]:
    which = slice(shards.start, shards.stop) if shard_count(kwargs) > 1 else slice(None)
    return {name: v[which] if isinstance(v, list) else v for name, v in kwargs.items()}


class _Split(Generator):
    def __init__(
        self,
        builder: Any,
        split: str,
        kwargs: dict[str, Any],
        unit_bytes: int,
        shared_sets: list[set[Any]],
    ) -> None:
        hooks = own_hooks(type(builder))
        hook = next((h for h in hooks[::-1] if h != "_split_generators"), "_generate_examples")
        super().__init__(f"{hook}()", shard_count(kwargs), unit_bytes)
        self._builder, self._split_name, self._shared_sets = builder, split, shared_sets
        self._method = "_generate_examples" if hook == "documents" else hook
        # An iterator or an open file serves for one pass, so the script is asked again for each.
        values = [item for v in kwargs.values() for item in (v if isinstance(v, list) else [v])]
        self._kwargs = None if any(isinstance(value, Iterator) for value in values) else kwargs
        try:
            inspect.signature(self._generate).bind(**kwargs)
        except TypeError as error:
            remedy = (
                "Give both the same names."
                if "_split_generators" in hooks
                else f"It gets the list `files` if there are {named('data_files')}, unless you "
                "override _split_generators."
            )
            raise TokpackError(
                f"The gen_kwargs of {split} are {listing(kwargs)}, which do not fit "
                f"{self._generate.__name__} of {type(builder).__name__}: {error}. {remedy}"
            ) from None

    @property
    def _generate(self) -> Any:
        return getattr(self._builder, self._method)

    def examples(self, shards: range) -> Iterable[Any]:
        kwargs = (
            gen_kwargs_of(self._builder)[self._split_name] if self._kwargs is None else self._kwargs
        )
        for pair in self._generate(**of_shards(kwargs, shards)):
            if not (isinstance(pair, tuple) and len(pair) == 2):
                raise TokpackError(
                    f"{self.name} yielded {shorten(pair)}. Yield pairs: a key, and the example."
                )
            if self._method == "_generate_tables":
                yield from pair[1].to_pylist()
            else:
                yield pair[1]

    def state(self) -> CodeHash:
        if any(self._shared_sets):  # Reading a split again would not show what it does to another.
            raise TokpackError(
                f"{self.name} fills a set that outlives the call, but each split and worker has its own. "
                "To keep one split's texts out of another, fill it in _split_generators, or use "
                f"{named('dedup')}."
            )
        # The lists are copied for each call.
        kwargs = [value for value in (self._kwargs or {}).values() if not isinstance(value, list)]
        return hash_code(None, code_of(self._builder).digest, kwargs)

    def encoder(self, column: str) -> Callable[[Any], Any] | None:
        feature = (self._builder.info.features or {}).get(column)
        is_plain = isinstance(feature, datasets.Value | datasets.ClassLabel)
        return functools.partial(_encoded, column, feature) if is_plain else None


def _encoded(column: str, feature: Any, value: Any) -> Any:
    """Encode a value as `datasets` would, which would also make text of a list, of bytes and of NaN."""
    if not isinstance(value, (str, int, float)) or value != value:
        return value
    try:
        return feature.encode_example(value)
    except ValueError:
        raise BadRecord(
            f"has {shorten(value, 40)} in {column!r}, which is no {feature}. Fix it."
        ) from None
