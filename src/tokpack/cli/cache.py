"""`tokpack cache`."""

import re
from typing import Any

import click

from tokpack.cli.flags import JSON, Command, Result
from tokpack.cli.report import print_table
from tokpack.core.errors import TokpackError, printable
from tokpack.core.options import Options, option

_SECONDS = {"m": 60, "h": 3600, "d": 86_400, "w": 604_800}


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
        print_table([["source", "MB", "last use"], *lines])
    click.echo(printable(f"{sum(e['bytes'] for e in entries) / 1e6:,.1f} MB in {folder}."))


def _seconds(age: str) -> float:
    if not (match := re.fullmatch(r"(\d{1,9}(?:\.\d+)?) ?([mhdw])", age)):
        raise TokpackError(f"--older-than cannot take {age!r}. Give a time such as 12h, 30d or 4w.")
    return float(match[1]) * _SECONDS[match[2]]
