"""A survey as one HTML page, which has no script and fetches nothing."""

import re
from importlib.resources import files
from pathlib import Path

import jinja2

from tokpack.core.errors import TokpackError, printable
from tokpack.core.ledger import figure_table
from tokpack.inspection.survey import Survey
from tokpack.storage.failures import failing

# How a page of any version starts.
_OPENING = re.compile(
    rb'<!DOCTYPE html>\s+<html lang="en">\s+(<meta [^>]+>\s+)+<title>[^<]*: tokpack inspect</title>'
)


def write_page(survey: Survey, path: Path) -> None:
    """Write the page, overwriting only an earlier page or an empty file."""
    with failing(f"Cannot write {path}", "Check the path."):
        if path.is_file() and path.stat().st_size:
            with path.open("rb") as file:
                if not _OPENING.match(file.read(2**16)):
                    raise TokpackError(
                        f"{path} is not a page that inspect wrote, so it is left as it is. "
                        "Give another --html path, or remove the file."
                    )
        path.write_text(as_page(survey), encoding="utf-8")


def as_page(survey: Survey) -> str:
    environment = jinja2.Environment(
        autoescape=True, undefined=jinja2.StrictUndefined, trim_blocks=True, lstrip_blocks=True
    )
    environment.filters["number"] = "{:,}".format
    source = files("tokpack.inspection").joinpath("page.html.jinja").read_text(encoding="utf-8")
    page = environment.from_string(source).render(survey=survey, figure_table=figure_table)
    return printable(page) + "\n"
