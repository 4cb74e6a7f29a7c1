"""The commands that work on built datasets and on the token cache."""

import io
import re
import sys
from pathlib import Path
from typing import Any

import click

from tokpack.cli.flags import JSON, Command, Result
from tokpack.cli.report import ledger_table, print_ledgers, table
from tokpack.core.errors import TokpackError, counted, log, printable
from tokpack.core.options import Option, Options, option, pairs, value_of

_DATASET = {"DIR_OR_REPO": "An output folder, a URL or a Hub repository."}
_SECONDS = {"m": 60, "h": 3600, "d": 86_400, "w": 604_800}


class _Repository(Options):
    config: str | None = option(None, "The config, in a repository with several.")
    revision: str | None = option(None, "A branch, tag or commit.")


class _Verify(Options):
    against: Any = option(None, "An input or a cache to rebuild rows from, too.", cli="repeated")
    sample: int | None = option(3, "With --against, how many units to rebuild, or none for all.")
    all: bool = option(False, "With --against, rebuild every unit.")


def verify() -> Command:
    def action(words: list[str], options: dict[str, Any]) -> Result:
        from tokpack.api import verifying

        against = options.pop("against", None)
        if options.pop("all", False):
            if not against:
                raise TokpackError("--all rebuilds units from the input. Name that with --against.")
            options["sample"] = None
        source = against[0] if against and len(against) == 1 else against
        provenance = verifying.verify(words[0], against=source, **options)
        splits = provenance["splits"].values()
        rows = sum(split["ledger"]["rows"] for split in splits)
        shards = sum(len(split["shards"]) for split in splits)
        compared = " The rebuilt units match." if against else ""
        summary = f"Verified: {counted(rows, 'row')} in {counted(shards, 'shard')}.{compared}"
        return Result(provenance, lambda: click.echo(summary))

    panels = {"Options": _Verify.declared() | _Repository.declared() | JSON}
    return Command(panels, action, _DATASET)


def export() -> Command:
    from tokpack.api import building
    from tokpack.output.options import OutputOptions
    from tokpack.recipes.export import Export

    def action(caches: list[str], options: dict[str, Any]) -> Result:
        with value_of("splits"):
            by_split = pairs(options.pop("splits", None))
        if len(caches) + bool(by_split) != 1:
            raise TokpackError("Name one CACHE, or give each of several as --split NAME=CACHE.")
        provenance = building.export(by_split or caches[0], **options)
        return Result(provenance, lambda: print_ledgers(provenance))

    split = Option(
        "NAME=CACHE exports a cache of one split under that name.", cli="repeated", flag="--split"
    )
    panels = {
        "Output": OutputOptions.declared() | JSON,
        "Rows": Export.declared() | {"splits": split},
    }
    return Command(panels, action, {"[CACHE]": "A save_to_disk folder with a column input_ids."})


class _Push(Options):
    config: str | None = option(None, "A name, so that one repository holds several recipes.")
    private: bool = option(False, "Make it private, and refuse a public one.")
    revision: str | None = option(None, "The branch. It is made if it is missing. Default: main.")


def push() -> Command:
    def action(words: list[str], options: dict[str, Any]) -> Result:
        from tokpack.hub import pushing

        commit = pushing.push(*words, **options)
        return Result({"commit": commit}, lambda: click.echo(commit))

    paths = {"DIR": "An output folder.", "REPO_ID": "USER/NAME. It is made if it is missing."}
    return Command({"Options": _Push.declared() | JSON}, action, paths)


class _Inspect(Options):
    split: str | None = option(None, "The split to show. Default: the first that has rows.")
    rows: str | None = option(
        None, "The rows to show, such as 0,5-7,-1, or none. Default: the first and the last."
    )
    full: bool = option(False, "Show all of a long row, not only its head and tail.")
    html: str | None = option(None, "Write a self-contained page to this file instead.")


def inspect() -> Command:
    def action(words: list[str], options: dict[str, Any]) -> Result:
        from tokpack.formats.locating import open_dataset
        from tokpack.inspection.page import write_page
        from tokpack.inspection.survey import survey
        from tokpack.inspection.terminal import print_survey

        html = options.pop("html", None)
        found = survey(
            open_dataset(words[0], **_Repository.among(options)), **_Inspect.among(options)
        )
        if html is not None:
            write_page(found, Path(html))
            log.info("Wrote %s.", printable(html))
            return Result(found.as_dict(), lambda: None)

        def show() -> None:
            if isinstance(sys.stdout, io.TextIOWrapper):
                sys.stdout.reconfigure(errors="replace")  # A legacy encoding lacks characters.
            print_survey(found, ledger_table(found.ledgers))

        return Result(found.as_dict(), show)

    panels = {"Options": _Inspect.declared() | _Repository.declared() | JSON}
    return Command(panels, action, _DATASET)


class _Cache(Options):
    token_cache: str | None = option(None, "The cache's folder. Default: the Hugging Face cache.")
    clear: bool = option(False, "Remove every entry.")
    older_than: str | None = option(None, "Remove entries unused for this long: 12h, 30d or 4w.")


def cache() -> Command:
    def action(words: list[str], options: dict[str, Any]) -> Result:
        from tokpack.mixing.cache.store import TokenCache

        cache, age = TokenCache.at(options.get("token_cache")), options.get("older_than")
        if age is None and not options.get("clear"):
            entries = cache.survey()
            return Result(entries, lambda: _print_entries(entries, str(cache.folder)))
        freed = cache.clear(0 if age is None else _seconds(age))
        summary = printable(f"Freed {freed / 1e6:,.1f} MB in {cache.folder}.")
        return Result({"freed_bytes": freed}, lambda: click.echo(summary))

    return Command({"Options": _Cache.declared() | JSON}, action)


def _print_entries(entries: list[dict[str, Any]], folder: str) -> None:
    if lines := [[e["source"], f"{e['bytes'] / 1e6:,.1f}", e["last_use"]] for e in entries]:
        click.echo(table([["source", "MB", "last use"], *lines]))
    click.echo(printable(f"{sum(e['bytes'] for e in entries) / 1e6:,.1f} MB in {folder}."))


def _seconds(age: str) -> float:
    if not (match := re.fullmatch(r"(\d{1,9}(?:\.\d+)?) ?([mhdw])", age)):
        raise TokpackError(f"--older-than cannot take {age!r}. Give a time such as 12h, 30d or 4w.")
    return float(match[1]) * _SECONDS[match[2]]
