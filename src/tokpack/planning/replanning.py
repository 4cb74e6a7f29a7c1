"""Make the manifests of a stage that has none, by planning and packing it again."""

import functools
import io
import json
from collections import deque
from collections.abc import Callable
from contextlib import suppress
from typing import Any, cast

from tokpack.core.errors import log, printable
from tokpack.core.hashing import digest
from tokpack.core.ledger import Ledger
from tokpack.engines.engine import Engine
from tokpack.engines.unit import Unit
from tokpack.formats.manifest import Manifests, ManifestWriter
from tokpack.mixing.cache.fill import entry_units
from tokpack.mixing.cache.store import TokenCache
from tokpack.planning.content import OnRows
from tokpack.planning.corpus import Corpus
from tokpack.planning.plan import Plan, RowMaker, make_plan
from tokpack.planning.resolved import Resolved
from tokpack.storage.folder import CountedFile, Folder

# Packs a unit, and counts it in the ledger.
PackUnit = Callable[[Unit, Ledger, OnRows], None]


def manifests_of_recipe(label: str, resolved: Resolved, engine: Engine) -> Manifests:
    """Those of a pinned recipe file. The token cache keeps them while the stage's input is the same."""
    corpus = cast(Corpus, resolved.content)
    # The identity does not show what a script reads by itself, as the names of the entries do.
    entries = [unit.name for unit in entry_units(corpus.parts)]
    earlier = [stage.manifests(engine).files for stage in corpus.stages if not stage.built]
    key = digest([resolved.identity.key, resolved.local_version, entries, earlier])

    def make(home: Folder) -> list[Any]:
        plan = plan_again(label, resolved, engine)
        return write_manifests(plan, functools.partial(only_pack, plan.maker), engine, home, key)[0]

    return made_once(key, [Folder.at(corpus.cache.folder)], corpus.cache, make)


def made_once(
    key: str, homes: list[Folder], cache: TokenCache, make: Callable[[Folder], list[Any]]
) -> Manifests:
    """Find stored manifests in any of `homes`, or else make them in the first while other ranks wait."""
    name = _name(key)

    def stored() -> Manifests | None:
        for home in homes:
            with suppress(OSError, ValueError):
                files = json.loads(home.read(name))
                if all(home.exists(file["path"]) for file in files):
                    return Manifests(home, files)
        return None

    if found := stored():
        return found
    with suppress(OSError):
        cache.folder.mkdir(parents=True, exist_ok=True)
    with cache.locking(f"{key[:32]}.lock", lambda: log.info("Another build is planning a stage.")):
        if found := stored():
            return found
        with homes[0].writing("Make room there."):
            homes[0].write_json(name, files := make(homes[0]))
    return Manifests(homes[0], files)


def plan_again(label: str, resolved: Resolved, engine: Engine) -> Plan:
    log.info("Planning the earlier stage %s again.", printable(label))
    return make_plan(resolved, engine.without_rank(), for_folder=True)


def write_manifests(
    plan: Plan, pack: PackUnit, engine: Engine, home: Folder, key: str
) -> tuple[list[Any], dict[str, Ledger]]:
    """Return the files in order, and the ledger of each split."""
    files, totals = {}, {split: Ledger() for split in plan.units}
    work = functools.partial(_manifest_of, pack)
    with engine.run(
        work, plan.all_units, "Packing", lambda _, done: done[2].row_tokens
    ) as finished:
        for unit, (data, figures, ledger) in finished:
            home.write(path := _name(key, unit.split, unit.index), data)
            files[unit] = {"path": path, "split": unit.split, **figures}
            totals[unit.split].add(ledger)
    return [files[unit] for unit in plan.all_units], totals


def only_pack(maker: RowMaker, unit: Unit, ledger: Ledger, on_rows: OnRows) -> None:
    deque(maker.packed_rows(unit, ledger, on_rows), maxlen=0)


def _manifest_of(pack: PackUnit, unit: Unit) -> tuple[bytes, dict[str, Any], Ledger]:
    writer, ledger = ManifestWriter(CountedFile(data := io.BytesIO(), hashed=True)), Ledger()
    pack(unit, ledger, writer.add)
    figures = writer.finish()
    return data.getvalue(), figures, ledger


def _name(*key: Any) -> str:
    """A name like those of the token cache's own files, which `tokpack cache` lists and clears."""
    return f"tokpack-{digest(key)[:32]}.manifest"
