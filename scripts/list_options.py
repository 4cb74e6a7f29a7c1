"""Write docs/options.md from the options' definitions.

Usage: python scripts/list_options.py
"""

import inspect
import json
from collections import defaultdict
from pathlib import Path

import click

import tokpack
from tokpack.cli import COMMANDS, load_command
from tokpack.cli.flags import spelling
from tokpack.core.options import Option
from tokpack.recipes.registry import RECIPES

PAGE = Path(__file__).parent.parent / "docs/options.md"
HEAD = """\
# Options

<!-- Made by scripts/list_options.py. Edit an option's definition, and run that again. -->

Look here for an option's name, default and meaning. An option is a keyword in Python, the same word
in a [recipe file](recipes.md), and a flag on the [command line](command-line.md):

```sh
tokpack build synthetic --num-rows 4 --out rows
```

```python
import tokpack

tokpack.build("synthetic", num_rows=4, out="rows")
```

Most options are both. The few others say "flag only" or "keyword only", and `...` marks a flag that can
be repeated. An option whose default or meaning depends on the builder has a line for each. The arguments of
`stream`, `Loader`, the collators and the processors' classes are keywords, and are on their own pages.
"""
# The sections for builders, in order. They are those of `tokpack build BUILDER --help`.
SECTIONS = {
    "Input": "What is read. `load_dataset`, `build` and `stats` take these, and the next two groups.",
    "Rows": "How records become tokens, and tokens become rows.",
    "Mixing": "Which documents are used, and in which order.",
    "Processors": (
        "What is added to the rows. In Python you can also pass objects such as `Positions()` in "
        "`processors`, which run after these."
    ),
    "Output": (
        "Where and how `build` runs. None of these changes a row. `stats` and `tokenize` take "
        "`workers`, `engine`, `rank` and `world_size`."
    ),
}
# The commands that take no builder, with their functions in Python.
FUNCTIONS = {
    "verify": "verify",
    "export": "export",
    "schema": "infer_schema",
    "vocab": "select_vocab",
    "reduce-model": "reduce_model",
    "push": "push",
}
# Flags that the command obeys itself, and never passes to its function.
FLAGS_ONLY = {
    "build": {"sources"},
    "verify": {"all"},
    "export": {"splits"},
    "schema": {"out"},
    "vocab": {"out"},
}
COLUMNS = ["Keyword", "Flag", "Default", "Meaning"]
FLAG_ONLY, KEYWORD_ONLY = "flag only", "keyword only"
Line = tuple[str, ...]


def page() -> str:
    groups = builder_lines()
    sections = [
        section(title, SECTIONS[title], [*COLUMNS, "Builders"], with_builders(lines))
        for title, lines in groups.items()
    ]
    listed = {line for lines in groups.values() for line in lines}
    others = [name for name, (module, _) in COMMANDS.items() if module != "build"]
    return "\n".join([HEAD, *sections, *(command_section(name, listed) for name in others)])


def builder_lines() -> dict[str, dict[Line, list[str]]]:
    """For each section, its lines and the builders that each one holds for."""
    group = load_command("build")
    groups = {title: defaultdict(list) for title in SECTIONS}
    for builder in RECIPES:
        for title, options in group.get_command(click.Context(group), builder).panels.items():
            for name, option in options.items():
                groups[title][cells("build", name, option)].append(builder)
    return groups


def with_builders(lines: dict[Line, list[str]]) -> list[Line]:
    def said(builders: list[str]) -> str:
        lacking = [name for name in RECIPES if name not in builders]
        return ", ".join(builders) if len(lacking) > 1 else " but ".join(["all", *lacking])

    keywords = [line[0] for line in lines]
    together = sorted(lines, key=lambda line: keywords.index(line[0]))
    return [(*line, said(lines[line])) for line in together]


def command_section(command: str, listed: set[Line]) -> str:
    options = {k: o for panel in load_command(command).panels.values() for k, o in panel.items()}
    lines = [cells(command, name, option) for name, option in options.items()]
    about = COMMANDS[command][1]
    if function := FUNCTIONS.get(command):
        keywords = inspect.signature(getattr(tokpack, function)).parameters.values()
        further = [
            f"`{k.name}`" for k in keywords if k.kind is k.KEYWORD_ONLY and k.name not in options
        ]
        about += f" In Python it is `tokpack.{function}`"
        about += f", which also takes {' and '.join(further)}." if further else "."
    shared = [
        flag if name == FLAG_ONLY else name for name, flag, *_ in filter(listed.__contains__, lines)
    ]
    about += f"\n\nOf the options above, it takes {', '.join(shared)}." * bool(shared)
    own = [line for line in lines if line not in listed]
    return section(f"`tokpack {command}`", about, COLUMNS, own)


def cells(command: str, name: str, option: Option) -> Line:
    has_function = command in ("build", *FUNCTIONS)
    has_keyword = has_function and name not in {"json", *FLAGS_ONLY.get(command, ())}
    if option.cli == "none":
        flag = "`INPUT`" if name == "data_files" else KEYWORD_ONLY
    else:
        flag = f"`{spelling(option)}`{' ...' * (option.cli == 'repeated')}"
    default = option.default
    shown = json.dumps(default) if isinstance(default, str) else repr(default)
    return f"`{name}`" if has_keyword else FLAG_ONLY, flag, f"`{shown}`", option.help


def section(title: str, about: str, heads: list[str], lines: list[Line]) -> str:
    rows = [heads, ["---"] * len(heads), *([c.replace("|", "\\|") for c in line] for line in lines)]
    table = "".join(f"| {' | '.join(row)} |\n" for row in rows)
    return f"## {title}\n\n{about}\n\n{table}"


if __name__ == "__main__":
    PAGE.write_text(page())
