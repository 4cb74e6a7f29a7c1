"""Read arrays of ids, and the tensor files in which TensorRT Edge-LLM and EAGLE-3 keep them."""

import copy
import os
import posixpath
import tempfile
from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np
from safetensors import safe_open

from tokpack.core.errors import TokpackError, first_line, listing, shorten
from tokpack.storage.folder import Folder
from tokpack.storage.urls import Location, locate

# Sixteen times the largest vocabulary in use. Tables of this many ids are still small.
MOST_IDS = 2**24
EAGLE_FILE = "eagle3_vocab.safetensors"
# Ours, TensorRT Edge-LLM's export of a draft, EAGLE-3's trainer's, and a draft's checkpoints.
D2T_FILES = (EAGLE_FILE, "d2t.safetensors", "cache.pt", "model.safetensors", "pytorch_model.bin")
_TORCH_SUFFIXES = (".pt", ".pth", ".bin")


def integers(values: Any, what: str) -> np.ndarray:
    """A list, an array or a tensor of any shape, as int64."""
    try:
        array = np.asarray(values.cpu() if hasattr(values, "cpu") else values)
    except (ValueError, TypeError, RuntimeError):
        array = np.array(None)
    if array.size and array.dtype.kind not in "iu":
        shown = " ".join(shorten(values).split())  # An array prints on several lines.
        raise TokpackError(f"{what} must be an array of whole numbers, not {shown}.")
    return array.astype(np.int64)


def vector(values: Any, what: str) -> np.ndarray:
    array = integers(values, what)
    if array.ndim != 1 or not array.size:
        raise TokpackError(
            f"{what} must be a flat array of at least one number. Its shape is {array.shape}."
        )
    return array


def find_file(
    location: Location, names: Sequence[str], storage_options: Mapping[str, Any] | None = None
) -> tuple[Folder, str]:
    """The folder and the name of the file at `location`, or of the first of `names` under it."""
    given = Folder.at(location, storage_options)
    try:
        path = next((name for name in names if given.exists(name)), None)
        if path is None and not given.url.endswith((".safetensors", *_TORCH_SUFFIXES)):
            raise TokpackError(
                f"{given.label} is no .safetensors or .pt file, and no folder that holds "
                f"{names[0]}. Check the path."
            )
        if path is None and not given.exists(""):
            raise TokpackError(f"There is no file {given.label}. Check the path.")
    except OSError as error:
        raise TokpackError(f"Cannot read {given.label}: {first_line(error)}.") from error
    url, label = (posixpath.join(at, path) if path else at for at in (given.url, given.label))
    parent, name = posixpath.split(url)
    return Folder(parent, posixpath.dirname(label) or ".", storage_options), name


def read_tensors(folder: Folder, name: str, wanted: Sequence[str]) -> dict[str, Any]:
    """Those of the `wanted` tensors that the file has. A checkpoint's weights are not loaded."""
    label = f"{folder.label}/{name}"
    try:
        with tempfile.TemporaryDirectory() as scratch:
            filesystem, path = locate(f"{folder.url}/{name}", folder.storage_options)
            if not folder.is_local:  # Both libraries map the file.
                remote, path = path, f"{scratch}/tensors"
                filesystem.get_file(remote, path)
            if name.endswith(_TORCH_SUFFIXES):
                keys, found = _load_torch(path, label, wanted)
            else:
                with safe_open(path, "numpy") as file:
                    keys = file.keys()
                    found = {key: file.get_tensor(key) for key in wanted if key in keys}
    except TokpackError:
        raise
    except Exception as error:  # The two libraries and the filesystems share no error type.
        raise TokpackError(
            f"Cannot read {label} as a file of tensors ({first_line(error)}). Fetch it again."
        ) from error
    if found.keys() <= {"t2d"}:
        raise TokpackError(
            f"{label} has no tensor {wanted[0]!r}. It has {listing(keys, 4)}. Name another file."
        )
    return found


def draft_targets(d2t: Any, vocab_size: int) -> np.ndarray:
    """The ids that an EAGLE draft can propose. `d2t` is an array, a file or a folder."""
    if not isinstance(d2t, str | os.PathLike):
        return targets_of({"d2t": d2t}, "d2t", vocab_size)
    folder, name = find_file(d2t, D2T_FILES)
    tensors = read_tensors(folder, name, ("d2t", "t2d"))
    return targets_of(tensors, f"d2t in {folder.label}/{name}", vocab_size)


def targets_of(tensors: Mapping[str, Any], what: str, vocab_size: int) -> np.ndarray:
    offsets = vector(tensors["d2t"], what)
    targets = np.arange(len(offsets)) + offsets
    if (is_outside := (targets < 0) | (targets >= vocab_size)).any():
        i = int(is_outside.argmax())
        raise TokpackError(
            f"{what} sends draft id {i} to {i} + {offsets[i]} = {i + int(offsets[i])}, outside 0 to "
            f"{vocab_size - 1}. It must hold offsets, not ids, and be for this model."
        )
    if "t2d" in tensors and not np.array_equal(
        np.flatnonzero(np.asarray(tensors["t2d"])), np.unique(targets)
    ):
        raise TokpackError(
            f"{what} does not lead to the ids that t2d marks. It must hold offsets, not ids."
        )
    return targets


def _load_torch(path: str, label: str, wanted: Sequence[str]) -> tuple[list[str], dict[str, Any]]:
    try:
        import torch
    except ImportError:
        raise TokpackError(
            f"Reading {label} needs torch. Install it, or give a safetensors file."
        ) from None
    stored = torch.load(path, map_location="cpu", weights_only=True, mmap=True)
    # Copies let go of the file, which Windows cannot remove while it is mapped.
    return list(stored), {key: copy.deepcopy(stored[key]) for key in wanted if key in stored}
