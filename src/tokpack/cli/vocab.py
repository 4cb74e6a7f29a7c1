"""The commands that choose a vocabulary and cut a model down to it."""

from collections.abc import Mapping
from typing import Any

import click

from tokpack.cli.build import with_inputs
from tokpack.cli.flags import JSON, Command, Result
from tokpack.cli.report import percent, table
from tokpack.core.errors import TokpackError, counted
from tokpack.core.options import Options, option


class _ReduceModel(Options):
    vocab: str | None = option(None, "The folder of a lossless map. Required.")
    out: str | None = option(None, "A new or empty folder for the smaller model. Required.")
    tokenizer: str | None = option(None, "The full tokenizer, if it does not lie with the model.")
    evaluate: tuple[str, ...] = option(
        (), "Files of texts or chats, on which both models get their bits per byte.", cli="repeated"
    )


def vocab() -> Command:
    from tokpack.output.options import OutputOptions
    from tokpack.sources.inputs import InputOptions
    from tokpack.storage.folder import Folder
    from tokpack.tokenizing.options import TokenizerOptions
    from tokpack.tokenizing.vocab_map import replaced_files
    from tokpack.vocab.options import VocabOptions, chat_options
    from tokpack.vocab.selection import select_vocab

    def action(inputs: list[str], options: dict[str, Any]) -> Result:
        if not (out := options.pop("out", None)):
            raise TokpackError("There is no output folder. Name one with --out.")
        # A folder that cannot take the map is refused before the corpus is read.
        replaced_files(Folder.at(out), options.get("lossless", False))
        chosen = select_vocab(**with_inputs(inputs, options))
        chosen.save(out)
        sizes = {"size": len(chosen), "vocab_size": chosen.vocab_size}
        found = sizes | {"method": chosen._info["method"], "coverage": chosen.coverage}
        return Result(found, lambda: _print_coverage(chosen.coverage or {}, len(chosen)))

    declared = VocabOptions.declared()
    shared = {
        "Tokenizer": TokenizerOptions.declared(),
        "Input": InputOptions.declared(),
        "Chats": chat_options(),
    }
    own = {k: v for k, v in declared.items() if not any(k in names for names in shared.values())}
    panels = {
        "Vocabulary": {"out": OutputOptions.declared()["out"], **own, **JSON},
        **{title: {name: declared[name] for name in names} for title, names in shared.items()},
    }
    inputs = {
        "[INPUT]...": "Files, folders, globs or URLs of texts or chats, or one folder of built rows."
    }
    return Command(panels, action, inputs)


def reduce_model() -> Command:
    def action(words: list[str], options: dict[str, Any]) -> Result:
        from tokpack.vocab import reduced_model

        if not options.get("vocab"):
            raise TokpackError("There is no map. Name its folder with --vocab.")
        if not options.get("out"):
            raise TokpackError("There is no output folder. Name one with --out.")
        sizes = reduced_model.reduce_model(words[0], **options)
        return Result(sizes, lambda: _print_sizes(sizes))

    panels = {"Options": _ReduceModel.declared() | JSON}
    model = {"MODEL": "A causal language model: a Hub name or a folder."}
    return Command(panels, action, model)


def _print_sizes(sizes: Mapping[str, Mapping[str, float]]) -> None:
    width = max(map(len, sizes))
    click.echo(f"{'':{width}}{'before':>16}{'after':>16}{'kept':>8}")
    for name, size in sizes.items():
        before, after = size["before"], size["after"]
        digits = 3 if name == "bits_per_byte" else 0
        is_cost = name in ("bits_per_byte", "tokens")
        change = f"{after / before - 1:+.1%}" if is_cost else f"{after / before:.1%}"
        click.echo(f"{name:{width}}{before:16,.{digits}f}{after:16,.{digits}f} {change:>7}")


def _print_coverage(coverage: Mapping[str, Any], size: int) -> None:
    from tokpack.vocab.coverage import SHARES

    lines = [[name.replace("held_out_", "held-out ") for name in ("size", *SHARES)]]
    for line in coverage["by_size"]:
        star = "* " if line["size"] == size else ""
        lines.append([f"{star}{line['size']:,}", *(percent(line[name]) for name in SHARES)])
    click.echo(table(lines, first="right"))
    whole, sampled = coverage["counted"], coverage["sampled"]
    held = whole["held_out_documents"]
    click.echo(
        f"Counted {counted(whole['tokens'], 'token')} in {counted(whole['documents'], 'document')}, "
        f"{held:,} of which {'serves' if held == 1 else 'serve'} as held out."
    )
    if sampled["documents"] < whole["documents"]:
        click.echo(
            f"The shares of documents are from a sample of {sampled['documents']:,}, and of "
            f"{sampled['held_out_documents']:,} held out."
        )
    if "extra_tokens" in coverage:
        click.echo(f"The lossless tokenizer takes {coverage['extra_tokens']:.2%} more tokens.")
