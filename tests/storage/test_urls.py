"""Local paths follow the rules of their system, here those of Windows."""

import ntpath
import os
from pathlib import PureWindowsPath
from types import SimpleNamespace

import pytest

from tokpack.recipes import file_values
from tokpack.storage import urls


@pytest.fixture(autouse=True)
def on_windows(monkeypatch):
    for module in (file_values, urls):
        monkeypatch.setattr(module, "os", SimpleNamespace(**vars(os) | {"path": ntpath}))


@pytest.mark.parametrize(
    "path, located",
    [
        ("C:/data", r"C:\data"),
        (r"D:\data\*.jsonl", r"D:\data\*.jsonl"),
        (r"..\data", r"C:\data"),
        ("s3://bucket/data", "s3://bucket/data"),
    ],
)
def test_a_path_in_a_recipe_file_or_under_data_dir_is_joined_as_a_local_path(path, located):
    home = SimpleNamespace(resolve=lambda: PureWindowsPath("C:/proj"))
    assert file_values.FileValues("a.yaml", home, False)._located(path) == located
    assert ntpath.normpath(urls.files_under("C:/proj", path)) == ntpath.normpath(located)


def test_a_url_keeps_its_slashes():
    assert urls.files_under("s3://bucket", "a") == "s3://bucket/a"
    assert urls.split_location("s3://bucket/a") == ("s3://bucket", "a")
    assert urls.split_location(r"rows\provenance.json") == ("rows", "provenance.json")
