"""A survey as one HTML page, which has no script and fetches nothing."""

from importlib.resources import files

import jinja2

from tokpack._errors import printable
from tokpack._ledger import figure_table
from tokpack.inspection.survey import Survey


def as_page(survey: Survey) -> str:
    environment = jinja2.Environment(
        autoescape=True, undefined=jinja2.StrictUndefined, trim_blocks=True, lstrip_blocks=True
    )
    environment.filters["number"] = "{:,}".format
    source = files("tokpack.inspection").joinpath("page.html.jinja").read_text(encoding="utf-8")
    ledgers = {name: split["ledger"] for name, split in survey.provenance["splits"].items()}
    page = environment.from_string(source).render(
        survey=survey, splits=ledgers, figures=figure_table(ledgers)
    )
    return printable(page) + "\n"
