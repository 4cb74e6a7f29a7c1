"""The `tokpack` command. A command's code is imported only when it runs, so `--help` is quick."""

import gc
import logging
import sys
from importlib import import_module
from itertools import pairwise
from typing import Any

import click

from tokpack.core.errors import OptionSyntax, TokpackError, log, using_syntax

# Each command's summary, and the module whose function of the same name makes it.
COMMANDS = {
    "build": ("build", "Build a dataset folder with a builder, a script or a recipe file."),
    "stats": ("build", "Show the ledger and the lengths that a build would have."),
    "tokenize": ("build", "Fill the token cache, as the first round of a build by ranks."),
    "cache": ("commands", "List the token cache, or remove entries from it."),
    "verify": ("commands", "Check every checksum, row and figure of a built dataset."),
    "export": ("commands", "Turn rows that already exist into a dataset folder, unchanged."),
    "schema": ("schema", "Write a scaffold's schema from JSON answers, and report how many fit."),
    "vocab": ("vocab", "Choose a reduced vocabulary from a corpus, and report coverage."),
    "reduce-model": ("vocab", "Cut a model and its tokenizer down to a lossless vocabulary map."),
    "push": ("commands", "Verify a dataset folder, and publish it on the Hub in one commit."),
    "inspect": ("commands", "Show a dataset's ledger and lengths, and rows with their masks."),
}
_TOKENIZING = ("build", "stats", "tokenize", "vocab")
_OWN_PROCESS = "own process"  # Only there has a command still to import its code.
_INTERRUPTED = 130  # What a shell reports after Ctrl-C. click would give 1, as for an error.


def load_command(name: str) -> Any:
    module, summary = COMMANDS[name]
    command = getattr(import_module(f"tokpack.cli.{module}"), name.replace("-", "_"))()
    command.help = summary
    return command


def _tokenizer_words(args: list[str]) -> list[str]:
    """The value of `--tokenizer`, before there is a command to parse it."""
    return [b for a, b in pairwise(["", *args]) if "--tokenizer" in (a, b.partition("=")[0])]


class _Commands(click.Group):
    """It holds only names and summaries, and loads the command that is chosen."""

    def list_commands(self, ctx: click.Context) -> list[str]:
        return list(COMMANDS)

    def resolve_command(self, ctx: click.Context, args: list[str]) -> tuple[Any, Any, list[str]]:
        name, _, rest = super().resolve_command(ctx, args)
        is_help = not {*rest}.isdisjoint(ctx.help_option_names)
        if ctx.obj != _OWN_PROCESS or name not in _TOKENIZING or is_help:
            return name, name and load_command(name), rest
        from tokpack.tokenizing.preloading import Preloader

        preloader = Preloader(_tokenizer_words(rest))
        ctx.call_on_close(preloader.remember)
        with preloader.loading():
            return name, load_command(name), rest

    def invoke(self, ctx: click.Context) -> None:
        try:
            with using_syntax(OptionSyntax(flags={})):
                super().invoke(ctx)
        except KeyboardInterrupt:
            ctx.exit(_INTERRUPTED)


@click.group(
    "tokpack",
    cls=_Commands,
    commands=[click.Command(name, short_help=summary) for name, (_, summary) in COMMANDS.items()],
    context_settings={"help_option_names": ["-h", "--help"]},
)
@click.version_option(package_name="tokpack", message="tokpack %(version)s")
def app() -> None:
    """Turn text into training-ready token rows, and account for every token."""


def main() -> None:
    # The handler that Python falls back on prints warnings plainly. Here notes are shown too.
    log.addHandler(logging.lastResort or logging.StreamHandler())
    log.handlers[-1].setLevel(logging.INFO)
    log.setLevel(logging.INFO)
    # Importing `datasets` makes a great many objects that live until the end. Looking for garbage
    # among them, while they are made and again at exit, only adds to a short build's time.
    gc.set_threshold(500_000)
    try:
        # tokpack expands globs itself, in the same way on every system.
        app(prog_name="tokpack", obj=_OWN_PROCESS, windows_expand_args=False)
    except TokpackError as error:
        sys.exit(f"Error: {error}")
    finally:
        gc.freeze()
