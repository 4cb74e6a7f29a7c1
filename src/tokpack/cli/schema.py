"""The command that writes a scaffold's schema."""

import json
from pathlib import Path
from typing import Any

import click

from tokpack.api.schemas import SchemaOptions, infer_schema
from tokpack.cli.build import with_inputs
from tokpack.cli.flags import JSON, Command, Result
from tokpack.core.errors import TokpackError, log, printable
from tokpack.core.options import Options, option
from tokpack.processors.scaffold.schema import load_schema
from tokpack.sources.inputs import InputOptions
from tokpack.storage.failures import failing


class _Output(Options):
    out: str | None = option(None, "The file to write. Default: print the schema.")


def schema() -> Command:
    def action(inputs: list[str], options: dict[str, Any]) -> Result:
        out = options.pop("out", None)
        if out:
            _check_replaceable(Path(out))
        found = infer_schema(**with_inputs(inputs, options))
        text = json.dumps(found, indent=2)
        if not out:
            return Result(found, lambda: click.echo(text))
        with failing(f"Cannot write {out}", "Check --out."):
            Path(out).parent.mkdir(parents=True, exist_ok=True)
            Path(out).write_text(text + "\n")
        log.info("Wrote %s.", printable(out))
        return Result(found, lambda: None)

    declared, input_options = SchemaOptions.declared(), InputOptions.declared()
    own = {name: o for name, o in declared.items() if name not in input_options}
    panels = {"Schema": _Output.declared() | own | JSON, "Input": input_options}
    return Command(panels, action, {"[INPUT]...": "Files, folders, globs or URLs of chats."})


def _check_replaceable(out: Path) -> None:
    """A JSON Schema or the answers themselves are easily named by mistake."""
    try:
        if out.exists():
            load_schema(out)
    except TokpackError:
        raise TokpackError(
            f"{out} exists, and is no scaffold's schema. Name another file with --out."
        ) from None
