"""Windows cannot reopen a temporary file, nor remove or replace a file that is open or mapped."""

import os
from pathlib import Path

import fsspec
import psutil
import pytest

from tokpack import VocabMap
from tokpack.tokenizing import loading, vocab_map

from support import numbers_tokenizer


@pytest.mark.parametrize("name", ["cache.pt", "d2t.safetensors"])
def test_the_copy_of_a_remote_map_is_closed_before_it_is_read_or_removed(monkeypatch, name):
    torch = pytest.importorskip("torch")
    import safetensors.torch

    save = torch.save if name.endswith(".pt") else safetensors.torch.save_file
    save({"d2t": torch.tensor([2, 4, 7])}, name)
    fsspec.filesystem("memory").pipe(f"/draft/{name}", Path(name).read_bytes())
    in_use = []

    def watch(owner, function):
        def watched(path, *arguments, **keywords):
            process = psutil.Process()
            held = {Path(file.path).name for file in process.open_files() + process.memory_maps()}
            in_use.append(Path(path).name in held)
            return original(path, *arguments, **keywords)

        original = getattr(owner, function)
        monkeypatch.setattr(owner, function, watched)

    for owner, function in [(torch, "load"), (vocab_map, "safe_open"), (os, "unlink")]:
        watch(owner, function)
    assert VocabMap.load(f"memory://draft/{name}").ids.tolist() == [2, 5, 9]
    assert in_use == [False, False]


def test_a_tokenizer_that_another_process_has_just_stored_and_holds_open_is_used(monkeypatch):
    def replace(draft, entry):
        Path(entry).write_bytes(draft.read_bytes())
        raise PermissionError

    Path("assets").mkdir()
    monkeypatch.setattr(loading, "cached_assets_path", lambda *_: Path("assets").absolute())
    monkeypatch.setattr(Path, "replace", replace)
    assert loading.load_tokenizer(numbers_tokenizer()).size == 100
    # The tokenizer's entry and its probe's are there, and neither's draft.
    assert len(list(Path("assets").iterdir())) == 2
