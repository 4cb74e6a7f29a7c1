"""The vocabulary map and its files, ours and those of TensorRT Edge-LLM and EAGLE-3.

docs/vocab.md gives their formats.
"""

import copy
import json
import os
import re
import tempfile
from collections.abc import Mapping, Sequence
from typing import Any, Self

import numpy as np
import orjson
import safetensors.numpy
from safetensors import safe_open

from tokpack.core.errors import TokpackError, counted, first_line, listing, require_torch, shorten
from tokpack.core.hashing import sha256
from tokpack.core.options import number
from tokpack.packing.documents import IGNORED
from tokpack.storage.failures import failing
from tokpack.storage.folder import Folder
from tokpack.storage.urls import Location, join_location, locate, split_location

MAP_FILE = "vocab_map.safetensors"
INFO_FILE = "reduced_vocab.json"
TOKENS_FILE = "full_tokens.json"
_COMMON_KEYS = ("vocab_size", "reduced_vocab_size", "method")
_TOKENIZER_KEYS = {"name": str, "size": int, "tokens_sha256": str}
# The only paths that a stored description can have us read or remove.
_COMPANION = re.compile(rf"{re.escape(TOKENS_FILE)}|tokenizer(/\w[\w.+ -]*)+")
# Sixteen times the largest vocabulary in use. Tables of this many ids are still small.
MOST_IDS = 2**24
EAGLE_FILE = "eagle3_vocab.safetensors"
# Ours, TensorRT Edge-LLM's export of a draft, EAGLE-3's trainer's, and a draft's checkpoints.
D2T_FILES = (EAGLE_FILE, "d2t.safetensors", "cache.pt", "model.safetensors", "pytorch_model.bin")
_TORCH_SUFFIXES = (".pt", ".pth", ".bin")


class VocabMap:
    """A reduced vocabulary: the sorted original `ids`, whose indices are the reduced ids.

    `vocab_size` is the full size, where it is known. `coverage` is the report of `select_vocab`,
    and None for a map from elsewhere.

    >>> import tokpack
    >>> tokpack.VocabMap([2, 5, 9], vocab_size=10).save("draft")
    >>> vocab = tokpack.VocabMap.load("draft")
    >>> vocab.restore([2, 0, -100]).tolist(), vocab.d2t.tolist()
    ([9, 2, -100], [2, 4, 7])
    >>> vocab.reduce([9, 2, -100]).tolist()
    [2, 0, -100]
    """

    def __init__(self, ids: Any, vocab_size: int | None = None) -> None:
        if vocab_size is not None:
            vocab_size = number("vocab_size", vocab_size, int, 1, MOST_IDS)
        self.vocab_size = vocab_size
        self.ids = _checked_ids(ids, vocab_size or MOST_IDS)
        self.coverage: dict[str, Any] | None = None
        # The rest of INFO_FILE, and the files that it lists.
        self._info: dict[str, Any] = {}
        self._companions: dict[str, bytes] = {}

    def __len__(self) -> int:
        return len(self.ids)

    def __repr__(self) -> str:
        whole = f" of {self.vocab_size:,}" if self.vocab_size else ""
        return f"<VocabMap of {len(self):,}{whole} ids>"

    @property
    def d2t(self) -> np.ndarray:
        """EAGLE's offsets: the reduced id i stands for `i + d2t[i]`."""
        return self.ids - np.arange(len(self), dtype=np.int64)

    def reduce(self, ids: Any) -> Any:
        """Reduced ids for original ones, leaving -100. A tensor gives a tensor, all else NumPy."""
        original = integers(ids, "ids")
        reduced = np.where(original == IGNORED, IGNORED, self.ids.searchsorted(original))
        if (is_missing := (self.ids.take(reduced, mode="clip") != original) & (reduced >= 0)).any():
            token = self._token(first := int(original[is_missing][0]))
            raise TokpackError(
                f"The map lacks the id {first}{'' if token is None else f' ({token!r})'}. Choose a map "
                "that keeps it, or a lossless one, whose tokenizer gives reduced ids for any text."
            )
        return ids.long().new_tensor(reduced) if hasattr(ids, "new_tensor") else reduced[()]

    def restore(self, ids: Any) -> Any:
        """Original ids for reduced ones, leaving -100. A tensor gives a tensor, all else NumPy."""
        reduced = integers(ids, "ids")
        is_ignored = reduced == IGNORED
        if (is_outside := ((reduced < 0) & ~is_ignored) | (reduced >= len(self))).any():
            raise TokpackError(
                f"{reduced[is_outside][0]} is no reduced id: this map has 0 to {len(self) - 1}. "
                "Check that these ids were reduced, and by this map."
            )
        restored = np.where(is_ignored, reduced, self.ids.take(reduced, mode="clip"))
        return ids.long().new_tensor(restored) if hasattr(ids, "new_tensor") else restored[()]

    def with_input(self, ids: Any) -> Self:
        """A new map that also has these original ids: a request's, as a list, array or tensor."""
        joined = type(self)(np.union1d(self.ids, integers(ids, "ids")), self.vocab_size)
        joined._info = dict(self._info)
        # The report and a lossless tokenizer hold for the old ids only.
        joined._companions = {k: v for k, v in self._companions.items() if k == TOKENS_FILE}
        return joined

    def save(self, out: Location, storage_options: Mapping[str, Any] | None = None) -> None:
        """Write the map's files to a folder or URL, replacing any map that is there."""
        folder, files = Folder.at(out, storage_options), self._files()
        replaced = replaced_files(folder, bool(self._tokenizer_files))
        with failing(f"Cannot write to {folder.label}", "Fix that and save again."):
            # The map goes first and comes last, so that a save that fails leaves no mixture.
            for name in replaced:
                folder.remove(name)
            for name in sorted(files, key=lambda name: (name == MAP_FILE, name != INFO_FILE)):
                folder.write(name, files[name])

    @classmethod
    def load(cls, path: Location, storage_options: Mapping[str, Any] | None = None) -> Self:
        """Read a map of tokpack, TensorRT Edge-LLM or EAGLE-3, or that of an output folder."""
        names = (MAP_FILE, f"vocab/{MAP_FILE}", *D2T_FILES)
        folder, name = find_file(path, names, storage_options)
        tensors = read_tensors(folder, name, ("vocab_map", "d2t", "t2d"))
        # A draft's own d2t may lie beside the map of the model that it drafts for.
        info = _read_info(folder) if name in (MAP_FILE, EAGLE_FILE) else {}
        try:
            ids = tensors.get("vocab_map")
            if ids is None:
                ids = targets_of(tensors, "d2t", MOST_IDS)
            t2d_size = np.asarray(tensors.get("t2d", [])).size
            vocab = cls(ids, info.pop("vocab_size", None) or t2d_size or None)
            if (stated := info.pop("reduced_vocab_size", len(vocab))) != len(vocab):
                raise TokpackError(
                    f"it has {counted(len(vocab), 'id')}, and {INFO_FILE} says {stated}."
                )
            if info.pop("ids_sha256", vocab._sha256) != vocab._sha256:
                raise TokpackError(f"its ids are not those that {INFO_FILE} describes.")
            # TensorRT Edge-LLM's export copies a map without the files that it does not know.
            present = filter(folder.exists, info.pop("files", []))
            vocab._companions = {file: folder.read(file) for file in present}
        except (TokpackError, OSError) as error:
            raise TokpackError(
                f"{folder.label}/{name} is no sound map: {first_line(error)}. Make it again."
            ) from error
        vocab.coverage, vocab._info = info.pop("coverage", None), info
        return vocab

    # What follows is for tokpack itself.

    @property
    def _sha256(self) -> str:
        return sha256(self.ids.astype("<i4").tobytes())

    @property
    def _tokenizer_files(self) -> dict[str, bytes]:
        """The files of any lossless tokenizer."""
        files = self._companions.items()
        return {k.removeprefix("tokenizer/"): v for k, v in files if k.startswith("tokenizer/")}

    def _token(self, token_id: int) -> str | None:
        try:
            return orjson.loads(self._companions[TOKENS_FILE])[token_id] if token_id >= 0 else None
        except (LookupError, ValueError):
            return None

    def _files(self) -> dict[str, bytes]:
        info = {"vocab_size": self.vocab_size, "reduced_vocab_size": len(self), **self._info}
        info |= {"ids_sha256": self._sha256, "files": sorted(self._companions)}
        info |= {"coverage": self.coverage}
        known = {key: value for key, value in info.items() if value is not None}
        eagle = {"d2t": self.d2t}
        if self.vocab_size:
            eagle["t2d"] = np.zeros(self.vocab_size, bool)
            eagle["t2d"][self.ids] = True
        return {
            MAP_FILE: safetensors.numpy.save({"vocab_map": self.ids}),
            INFO_FILE: json.dumps(known, indent=2).encode() + b"\n",
            EAGLE_FILE: safetensors.numpy.save(eagle),
            **dict(sorted(self._companions.items())),
        }


def replaced_files(folder: Folder, has_tokenizer: bool) -> list[str]:
    """The files of the map that a new one replaces. Refuse a folder where others would be lost."""
    with failing(f"Cannot read {folder.label}"):
        if "" in (sizes := folder.sizes()):
            raise folder.is_a_file_error()
    is_inner = folder.is_local and folder.url.endswith("/vocab")
    if "provenance.json" in sizes or (is_inner and folder.exists("../provenance.json")):
        raise TokpackError(
            f"{folder.label} belongs to a built dataset, whose rows depend on its files. "
            "Choose another folder."
        )
    info = _read_info(folder)
    own = [MAP_FILE, EAGLE_FILE, *info.get("files", [])] if "ids_sha256" in info else []
    taken = sizes.keys() & {MAP_FILE, EAGLE_FILE, TOKENS_FILE, *([] if own else [INFO_FILE])}
    if foreign := sorted(taken - set(own)):
        raise TokpackError(
            f"{folder.label} holds files that tokpack did not write: {listing(foreign)}. "
            "Move them, or choose another folder."
        )
    if has_tokenizer and any(name.startswith("tokenizer/") for name in sizes.keys() - set(own)):
        raise TokpackError(
            f"{folder.label}/tokenizer holds files that are no map's. Choose another folder."
        )
    return [name for name in own if name in sizes]


def _checked_ids(given: Any, limit: int) -> np.ndarray:
    ids = vector(given, "A map's ids")
    if (is_outside := (ids < 0) | (ids >= limit)).any():
        raise TokpackError(f"The map has the id {ids[is_outside][0]}, outside 0 to {limit - 1}.")
    if (falls := np.diff(ids) <= 0).any():
        before, after = ids[falls.argmax() :][:2]
        raise TokpackError(f"A map's ids must rise, but {after} follows {before}.")
    return ids.astype(np.int32)


def _read_info(folder: Folder) -> dict[str, Any]:
    if not folder.exists(INFO_FILE):
        return {}
    try:
        info = json.loads(folder.read(INFO_FILE))
        if "ids_sha256" not in info.keys():  # noqa: SIM118 (it refuses what is no object)
            # Other tools add keys of their own, which may mean other things or name local paths.
            return {key: info[key] for key in _COMMON_KEYS if key in info}
        for name in info.get("files", []):
            if not _COMPANION.fullmatch(name):
                raise ValueError(f"it lists {shorten(name)}")
        for key, kind in _TOKENIZER_KEYS.items() if "tokenizer" in info else ():
            if not isinstance(info["tokenizer"].get(key), kind):
                raise ValueError(f"its tokenizer has no {key}")
    except (OSError, ValueError, TypeError, AttributeError, RecursionError) as error:
        raise TokpackError(
            f"{folder.label}/{INFO_FILE} is damaged ({first_line(error)}). Restore or remove it."
        ) from error
    return info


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
    with failing(f"Cannot read {given.label}"):
        path = next((name for name in names if given.exists(name)), None)
        if path is None and not given.url.endswith((".safetensors", *_TORCH_SUFFIXES)):
            raise TokpackError(
                f"{given.label} is no .safetensors or .pt file, and no folder that holds "
                f"{names[0]}. Check the path."
            )
        if path is None and not given.exists(""):
            raise TokpackError(f"There is no file {given.label}. Check the path.")
    url, label = (join_location(at, path) if path else at for at in (given.url, given.label))
    parent, name = split_location(url)
    return Folder(parent, split_location(label)[0] or ".", storage_options), name


def read_tensors(folder: Folder, name: str, wanted: Sequence[str]) -> dict[str, Any]:
    """Read the `wanted` tensors that a file has. A checkpoint's weights are not loaded."""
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
    require_torch(f"Reading {label}")
    import torch

    stored = torch.load(path, map_location="cpu", weights_only=True, mmap=True)
    # Copies let go of the file, which Windows cannot remove while it is mapped.
    return list(stored), {key: copy.deepcopy(stored[key]) for key in wanted if key in stored}
