import logging
import re

import pytest

import tokpack


@pytest.fixture(autouse=True)
def small_entries(monkeypatch, caplog):
    monkeypatch.setattr("tokpack.sources.units._ENTRY_BYTES", 400)
    monkeypatch.setattr("tokpack.sources.units._SMALL_FILE", 100)
    caplog.set_level(logging.INFO, "tokpack")


@pytest.fixture
def build(tiny, caplog):
    """It returns the tokens that were tokenized, by the build's own report."""

    def run(out="out", **options):
        options = {"tokenizer": tiny, "token_cache": "cache", "workers": 1} | options
        caplog.clear()
        tokpack.build("packed_text", out=out, overwrite=True, **options)
        found = re.search(r"and tokenized ([\d,]+)", caplog.text)
        return found and int(found[1].replace(",", ""))

    return run
