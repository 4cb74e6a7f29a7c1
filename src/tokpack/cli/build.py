"""The commands that take a builder: `build`, `stats` and `tokenize`."""

import re
import sys
from collections.abc import Callable
from contextlib import nullcontext, redirect_stdout, suppress
from typing import Any

import click

from tokpack.cli.flags import JSON, Command, Result
from tokpack.cli.report import print_ledgers, print_stats
from tokpack.core.errors import TokpackError
from tokpack.core.options import Option, Options, pairs, value_of

_ESCAPES = {"n": "\n", "r": "\r", "t": "\t"}
_INPUT = {"[INPUT]...": "Files, folders, globs or URLs. Quote a glob to keep it from the shell."}
_SOURCES = Option("Read the files that this provenance.json lists.", cli="text", flag="--sources")
Action = Callable[[Any, dict[str, Any]], Result | None]


def build() -> click.Group:
    from tokpack.api import building
    from tokpack.output.options import OutputOptions

    def action(name: Any, options: dict[str, Any]) -> Result:
        provenance = building.build(name, **options)
        return Result(provenance, lambda: print_ledgers(provenance))

    return _Builders(OutputOptions, action, JSON)


def stats() -> click.Group:
    from tokpack.api.stats import as_stats, measure
    from tokpack.engines.engine import Engine

    def action(name: Any, options: dict[str, Any]) -> Result:
        ledgers = measure(name, None, options)
        found = {split: as_stats(ledger) for split, ledger in ledgers.items()}
        lengths = {split: dict(ledger.exact_lengths or {}) for split, ledger in ledgers.items()}
        return Result(found, lambda: print_stats(found, lengths))

    return _Builders(Engine, action, JSON)


def tokenize() -> click.Group:
    from tokpack.api import stats
    from tokpack.engines.engine import Engine

    return _Builders(Engine, lambda name, options: stats.tokenize(name, None, options), {})


class _Builders(click.Group):
    """A builder's flags are known only once it is loaded, so each builder is a command of its own."""

    def __init__(self, run: type[Options], action: Action, printing: dict[str, Option]) -> None:
        self._run, self._action, self._printing = run, action, printing
        super().__init__(options_metavar="BUILDER [INPUT]...", subcommand_metavar="[OPTIONS]")

    def parse_args(self, ctx: click.Context, args: list[str]) -> list[str]:
        if args and args[0].startswith("-") and args[0] not in ctx.help_option_names:
            ctx.fail("BUILDER comes before the flags. Name a builder, a script or a recipe file.")
        return super().parse_args(ctx, args)

    def get_command(self, ctx: click.Context, cmd_name: str) -> Command:
        with redirect_stdout(sys.stderr):  # A script may print while it is imported.
            return _with_builder(cmd_name, self._run, self._action, self._printing)

    def format_options(self, ctx: click.Context, formatter: click.HelpFormatter) -> None:
        from tokpack.hf.recipes import find_recipe
        from tokpack.recipes.registry import RECIPES

        with formatter.section("Builders"):
            formatter.write_dl([(name, find_recipe(name).summary) for name in RECIPES])
        formatter.write_paragraph()
        formatter.write_text("BUILDER comes first, and may also be a script or a recipe file.")
        formatter.write_text(f"`{ctx.command_path} BUILDER --help` lists its options.")


def _with_builder(
    builder: str, run: type[Options], action: Action, printing: dict[str, Option]
) -> Command:
    from tokpack.hf.recipes import find_recipe, with_recipe_file
    from tokpack.mixing.options import MixOptions
    from tokpack.processors.flags import ProcessorFlags
    from tokpack.recipes.files import RecipeFile, is_recipe_file
    from tokpack.sources.inputs import InputOptions

    file = RecipeFile(builder) if is_recipe_file(builder) else None
    with file.with_line_numbers() if file else nullcontext():
        found = find_recipe(file.builder if file else builder)
    declared = found.recipe_class.declared()
    reads = "data_files" in declared

    def with_flags(inputs: list[str], options: dict[str, Any]) -> Result | None:
        keywords = with_inputs(inputs, options, found.names_splits)
        with with_recipe_file(builder, keywords, run) as (name, merged):
            return action(name, merged)

    inputs = InputOptions.among(declared) | ({"sources": _SOURCES} if reads else {})
    mixing = {
        k: v for k, v in MixOptions.declared().items() if "mix" in declared and k not in inputs
    }
    panels: dict[str, dict[str, Option]] = {
        "Output": run.declared() | printing,
        "Rows": {k: v for k, v in declared.items() if k not in inputs | mixing},
        "Mixing": mixing,
        "Processors": ProcessorFlags.declared(),
        "Input": inputs,
    }
    if not found.recipe_class.HAS_DOCUMENTS:
        del panels["Rows"]["format"]
    taken = {"--help", *(option.flag for panel in panels.values() for option in panel.values())}
    own = {k: option for k, option in found.script_options.items() if option.flag not in taken}
    panels = {"The script's own": own} | panels
    preset = {*found.preset, *(file.names if file else ())} if file or found.preset else None
    return Command(panels, with_flags, _INPUT if reads else {}, found.summary, preset)


def with_inputs(
    inputs: list[str], options: dict[str, Any], has_splits: bool = False
) -> dict[str, Any]:
    """Turn INPUT, and the `--split NAME=GLOB` that only the command line has, into keywords.

    For a script that `has_splits` of its own, as for a dataset, `--split` chooses among those.
    """
    options = dict(options)
    for name in ("doc_separator", "delimiter", "prompt_format"):
        if options.get(name):
            options[name] = re.sub(r"\\([nrt])", lambda match: _ESCAPES[match[1]], options[name])
    files: dict[str, Any] = {"train": inputs} if inputs else {}
    with value_of("splits"):
        splits = [pair for text in options.get("splits") or [] for pair in pairs(text).items()]
    if "sources" in options:
        if inputs or splits:
            raise TokpackError("--sources names all the input. Leave out INPUT and --split.")
        files = _files_listed_in(options.pop("sources"))
    elif not (options.get("dataset") or has_splits) and any(s != "train" for _, s in splits):
        del options["splits"]
        of_inputs = _folder_splits(inputs, options) or files
        files = {} if any(source in of_inputs for _, source in splits) else dict(of_inputs)
        for name, source in splits:
            files[name] = [*files.get(name, []), *of_inputs.get(source, [source])]
    # A lone folder may have splits of its own.
    is_lone = len(inputs) == 1 and files == {"train": inputs}
    return options | ({"data_files": inputs[0] if is_lone else files} if files else {})


def _folder_splits(inputs: list[str], options: dict[str, Any]) -> dict[str, list[str]] | None:
    """Those of a lone folder, which `--split` chooses among or adds to."""
    from tokpack.sources.inputs import InputOptions

    finder = InputOptions(input_format=options.get("input_format")).file_finder()
    if len(inputs) != 1 or finder.built_at(inputs[0]):
        return None
    with suppress(TokpackError):  # The build says what is wrong, or a script reads such files.
        if len(found := finder.expand_alone(inputs[0])) > 1:
            return {split: [url for url, _ in files] for split, files in found.items()}
    return None


def _files_listed_in(path: str) -> dict[str, list[str]]:
    from tokpack.formats.provenance import read_provenance
    from tokpack.storage.folder import Folder
    from tokpack.storage.urls import as_path, split_location

    folder, name = split_location(path)
    sources = read_provenance(Folder.at(folder or "."), name).get("sources", {})
    return {split: [as_path(s["name"]) for s in found] for split, found in sources.items()}
