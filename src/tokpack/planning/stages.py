"""Find the earlier stages of a run: those that `after` names, and the ones that those list."""

import dataclasses
import functools
import os
import posixpath
from collections.abc import Callable, Iterable, Iterator, Mapping
from contextlib import suppress
from contextvars import ContextVar
from pathlib import Path
from typing import Any, NamedTuple, cast

import yaml

from tokpack.core.errors import TokpackError, named, refuse
from tokpack.engines.engine import Engine
from tokpack.formats.built_folder import Built
from tokpack.formats.locating import open_dataset
from tokpack.formats.manifest import MANIFEST, Manifests, check_listed
from tokpack.formats.provenance import PROVENANCE, read_provenance
from tokpack.planning.corpus import Corpus
from tokpack.planning.migration import check_rule, migrated_manifests
from tokpack.planning.replanning import manifests_of_recipe
from tokpack.planning.resolved import OpenRecipe, Resolved
from tokpack.planning.stage import Stage, about_stage
from tokpack.recipes.documents import DocumentRecipe
from tokpack.recipes.files import RECIPE_FILE, RecipeFile, is_recipe_file
from tokpack.recipes.recipe import Recipe
from tokpack.recipes.registry import RECIPES
from tokpack.storage.failures import failing
from tokpack.storage.urls import join_location

# While pinned recipe files are being opened, each by its path. None marks those that lead here.
_pinned: ContextVar[dict[Path, Stage | None]] = ContextVar("pinned")


class Opener(NamedTuple):
    open_recipe: OpenRecipe
    resolve: Callable[[Recipe], Resolved]
    access: Mapping[str, Any]  # The keywords that say how to reach files, and change no row.


def open_stages(recipe: DocumentRecipe, opener: Opener) -> tuple[list[Stage], list[Stage]]:
    """The stages that `after` names, and all the earlier stages, each once and in a fixed order."""
    reset = _pinned.set(_pinned.get({}))
    try:
        given = []
        for location in recipe.mixing.after:
            with about_stage(location):
                given.append(_open(location, opener))
        stages = _distinct(given)
        for stage in stages:  # It grows meanwhile.
            stages += _distinct(_found_from(stage, stages, opener))
    finally:
        _pinned.reset(reset)
    for stage in stages:
        _check_earlier(stage, stages)
    given = [stage for stage in stages if any(map(functools.partial(_is_same, stage), given))]
    stages.sort(key=lambda stage: (stage.fingerprint, stage.record["sources_fingerprint"]))
    return given, _with_migrations(stages, opener)


def written_paths(stage: Stage, name: str) -> list[str]:
    """The paths that a folder's own recipe file gives an option. The Hub has no such file."""
    if not stage.built:
        return list(getattr(cast(Corpus, cast(Resolved, stage.origin).content).recipe.mixing, name))
    folder, loader = stage.built.folder, getattr(yaml, "CSafeLoader", yaml.SafeLoader)
    home = Path(folder.url).resolve() if folder.is_local else folder.url
    with suppress(OSError, yaml.YAMLError, LookupError, TypeError):
        paths = [
            join_location(home, path) for path in yaml.load(folder.read(RECIPE_FILE), loader)[name]
        ]
        return [path if "://" in path else os.path.normpath(path) for path in paths]
    return []


def _open(location: str, opener: Opener, pins: tuple[str, ...] = ()) -> Stage:
    """`pins` are the fingerprints that a recipe file may have, if it pins none itself."""
    path = Path(location).expanduser()
    if "://" not in location and is_recipe_file(location) and not path.is_dir():
        return _open_file(location, path.resolve(), opener, pins)
    access = {name: opener.access.get(name) for name in ("token", "storage_options")}
    folder = open_dataset(path if path.exists() else location, **access)
    with failing("Cannot read it", "Check its URL and the credentials.", Exception):
        built = Built(folder, read_provenance(folder))
    _check_builder(built.provenance["builder"])
    check_rule(built.provenance)
    name = Path(folder.url).resolve().name if folder.is_local else posixpath.basename(folder.label)
    if MANIFEST in built.provenance:
        check_listed(built)
    return Stage(folder.label, name, built.provenance, built, functools.partial(_stored, built))


def _stored(built: Built, engine: Engine) -> Manifests:
    return Manifests.of(built)


def _open_file(label: str, path: Path, opener: Opener, pins: tuple[str, ...]) -> Stage:
    """A recipe file stands for the folder that was built of it, since its globs may match more now."""
    out, pin = map(RecipeFile(label).output_option, ("out", "fingerprint"))
    # A build leaves a pinned file in its folder.
    for location in [*filter(None, [out]), *[str(path.parent)] * bool(pin)]:
        if pin and "://" not in location and not Path(location, PROVENANCE).exists():
            continue
        if (stage := _open(location, opener)).fingerprint.startswith(pin or ""):
            return stage
    opened = _pinned.get()
    if path not in opened:
        opened[path] = None
        opened[path] = _open_pinned(label, path, (pin,) if pin else pins, opener)
    if (pinned := opened[path]) is None:
        refuse(f"The stages go in a circle: {label} comes before itself. Fix its {named('after')}.")
    return pinned


def _open_pinned(label: str, path: Path, pins: tuple[str, ...], opener: Opener) -> Stage:
    recipe = opener.open_recipe(path, opener.access)
    _check_builder(recipe.BUILDER)
    identity = (resolved := opener.resolve(recipe)).identity
    if not pins:
        raise TokpackError(
            f"It names no `out` folder, and its input may have changed since it was trained on. Give "
            f"{named('after')} its folder. Or, if its input is as it was, add this line to it: "
            f"fingerprint: {identity.fingerprint[:16]}"
        )
    if not identity.fingerprint.startswith(pins):
        raise TokpackError(
            f"It no longer has the fingerprint {pins[0]}: a file's name or size, the tokenizer, an option "
            f"or a stage before it differs. Restore that, or give {named('after')} its folder."
        )
    record = resolved.record | {"fingerprint": identity.fingerprint}
    record["sources_fingerprint"] = identity.input_version
    return Stage(
        label, path.name, record, resolved, functools.partial(manifests_of_recipe, label, resolved)
    )


def _check_builder(name: str) -> None:
    if name not in RECIPES or "after" not in RECIPES[name].declared():
        raise TokpackError(f"It is a build of {name}. Give one of packed_text or packed_chat.")


def _is_same(stage: Stage, other: Stage) -> bool:
    return stage.is_listed_as(other.describe())


def _distinct(stages: Iterable[Stage]) -> list[Stage]:
    """Each stage once, as its folder if that is among them."""
    found: list[Stage] = []
    for stage in sorted(stages, key=lambda stage: not stage.built):
        found += [] if any(_is_same(stage, other) for other in found) else [stage]
    return found


def _missing(stage: Stage, stages: list[Stage]) -> list[Mapping[str, Any]]:
    return [own for own in stage.earlier if not any(other.is_listed_as(own) for other in stages)]


def _found_from(stage: Stage, known: list[Stage], opener: Opener) -> Iterator[Stage]:
    """Look for the stages that it lists where its recipe file says, and then beside it."""
    if not stage.built:
        found = cast(Corpus, cast(Resolved, stage.origin).content).stages
        yield from (own for own in found if not any(_is_same(own, other) for other in known))
        return
    if not (missing := _missing(stage, known)):
        return
    folder = stage.built.folder
    parent = posixpath.dirname(
        Path(folder.url).resolve().as_posix() if folder.is_local else stage.label
    )
    names = [posixpath.basename(own["name"]) for own in missing if "name" in own]
    written = written_paths(stage, "after")
    # 0.3.0 followed a recipe file with no pin. Its folder, if there is one, is often named like it.
    pins = tuple(own["fingerprint"] for own in missing if not own.get("checksum"))
    namesakes = [posixpath.splitext(path)[0] for path in written if pins and is_recipe_file(path)]
    namesakes = [path for path in namesakes if Path(path).is_dir()]
    for location in [*namesakes, *written, *(f"{parent}/{name}" for name in names)]:
        with suppress(TokpackError):  # `_check_earlier` says what is still missing.
            if missing and any(map((other := _open(location, opener, pins)).is_listed_as, missing)):
                missing = [own for own in missing if not other.is_listed_as(own)]
                yield other


def _check_earlier(stage: Stage, stages: list[Stage]) -> None:
    for listed in _missing(stage, stages):
        name = f" {listed['name']!r}" if "name" in listed else ""
        with about_stage(stage.label):
            raise TokpackError(
                f"The stage{name} before it, with the fingerprint {listed['fingerprint'][:16]}, is "
                f"missing or has been built again. Add its folder to {named('after')}."
            )


def _with_migrations(stages: list[Stage], opener: Opener) -> list[Stage]:
    """Let each folder with no manifests make them, after those of the stages before it."""
    done: dict[Stage, Stage] = {}
    for stage in sorted(stages, key=lambda stage: len(stage.earlier)):
        done[stage] = stage
        if stage.built and MANIFEST not in stage.record:
            earlier = [done[s] for s in stages if any(map(s.is_listed_as, stage.earlier))]
            given = stage.built, earlier, opener.open_recipe, opener.access
            done[stage] = dataclasses.replace(
                stage, find_manifests=functools.partial(migrated_manifests, *given)
            )
    return [done[stage] for stage in stages]
