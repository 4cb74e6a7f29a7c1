"""`--help` in plain sections. Typer's own tables cut off flags and defaults at 80 columns."""

from collections import defaultdict
from typing import Any

from typer.core import TyperCommand


class Command(TyperCommand):
    def collect_usage_pieces(self, ctx: Any) -> list[str]:
        return [*(str(p.metavar) for p in self.params if _is_argument(p)), "[OPTIONS]"]

    def format_options(self, ctx: Any, formatter: Any) -> None:
        sections = defaultdict(list)
        for parameter in self.params:
            title = "Arguments" if _is_argument(parameter) else "Options"
            title = getattr(parameter, "rich_help_panel", None) or title
            sections[title].append((_spelling(parameter), _meaning(parameter)))
        for title in sorted(sections, key=lambda title: title != "Arguments"):
            with formatter.section(title):
                formatter.write_dl(sections[title], col_max=24)


def _is_argument(parameter: Any) -> bool:
    return parameter.param_type_name == "argument"


def _spelling(parameter: Any) -> str:
    if _is_argument(parameter):
        return parameter.metavar
    flags = ", ".join([*parameter.opts, *parameter.secondary_opts])
    return flags if parameter.is_flag else f"{flags} {parameter.metavar or 'TEXT'}"


def _meaning(parameter: Any) -> str:
    default = (
        parameter.show_default if isinstance(parameter.show_default, str) else parameter.default
    )
    return parameter.help + (f" Default: {default}." if default else "")
