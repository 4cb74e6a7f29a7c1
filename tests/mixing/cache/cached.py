"""What the tests of the token cache share."""

from click.testing import CliRunner

from tokpack.cli import app

from support import (
    folder_files,
)


def shards(folder):
    return {name: data for name, data in folder_files(folder).items() if name.startswith("data/")}


DAMAGES = {
    "removed": lambda data: None,
    "empty": lambda data: b"",
    "cut": lambda data: data[:-9],
    "zeroed": lambda data: bytes(len(data)),
    "a token": lambda data: bytes([data[0] ^ 1]) + data[1:],
    "the index": lambda data: data[:300] + bytes([data[300] ^ 1]) + data[301:],
}


def cache_command(*words):
    return CliRunner().invoke(app, ["cache", "--token-cache", *words], catch_exceptions=False)
