"""Filesystems that have no `flock`: Lustre answers ENOSYS, and NFS with no lock daemon ENOLCK."""

import errno
import fcntl
import os
import time
from pathlib import Path

import pytest
from huggingface_hub import cached_assets_path

import tokpack
from tokpack.core.hashing import digest
from tokpack.storage.download_cache import Blocks

from support import write_jsonl

MARKER = "4242\nanother-host\n"


@pytest.fixture(params=[errno.ENOSYS, errno.ENOLCK], ids=errno.errorcode.get, autouse=True)
def no_flock(request, monkeypatch):
    def flock(*_):
        raise OSError(request.param, os.strerror(request.param))

    monkeypatch.setattr(fcntl, "flock", flock)
    monkeypatch.setattr(time, "sleep", lambda _: pytest.fail("It waits for a lock."))


def test_a_build_goes_on_past_the_markers_of_a_killed_one(tiny, caplog):
    Path("out").mkdir()
    for name in (".tokpack.lock", f".tokpack.{'0' * 32}.lock"):
        Path("out", name).write_text(MARKER)
    options = {"data_files": write_jsonl("in.jsonl", ["1 2"]), "tokenizer": tiny, "workers": 1}
    tokpack.build("packed_text", out="out", rank=0, world_size=2, **options)
    assert tokpack.build("packed_text", out="out", **options) == tokpack.verify("out")
    assert "The filesystem of out has no locks" in caplog.text


def test_a_download_goes_on_past_a_marker_and_is_kept(tmp_path):
    name = digest([str(tmp_path), 0, 3])
    (cached_assets_path("tokpack", "downloads", "locks") / name[:3]).write_text(MARKER)
    answers = [b"abc"]
    for _ in range(2):
        assert Blocks(str(tmp_path), 3, lambda *_: answers.pop()).read(0, 3) == b"abc"
