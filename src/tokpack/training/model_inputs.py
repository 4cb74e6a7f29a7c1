"""A batch as a model's keyword arguments, and the arguments that say that it is packed.

position_ids   0 1 2 0     cu_seq_lens_q, _k   0 3 4 6 8    where documents start, over all rows
               0 1 0 1     max_length_q, _k    3
                           seq_idx             0 0 0 1 / 2 2 3 3
                           use_cache           False        with a cache, transformers ignores positions
"""

import functools
from typing import Any, Self

import numpy as np

from tokpack.packing.documents import IGNORED
from tokpack.training.trainers import is_accelerate_operation

BOUNDARY_KEYS = ("seq_idx", "cu_seq_lens_q", "cu_seq_lens_k", "max_length_q", "max_length_k")


def packing_arguments(position_ids: np.ndarray, has_boundaries: bool) -> dict[str, Any]:
    """The arguments that mark a batch's documents. A run of padding counts as one.

    Rows of one document each need no boundaries, and a model that cannot obey them refuses them.
    """
    if not has_boundaries:
        return {"use_cache": False}
    starts = position_ids == 0
    starts[:, :1] = True
    edges = np.append(starts.ravel().nonzero()[0], starts.size)
    lengths = edges[1:] - edges[:-1]
    longest = int(lengths.max(initial=0))
    return {
        "seq_idx": np.arange(len(lengths), dtype=np.int32).repeat(lengths).reshape(starts.shape),
        "cu_seq_lens_q": edges.astype(np.int32),
        "cu_seq_lens_k": edges.astype(np.int32),
        "max_length_q": longest,
        "max_length_k": longest,
        "use_cache": False,
    }


class Batch(dict[str, Any]):
    """A dict of torch tensors that moves to a device as one."""

    def __init__(self, *args: Any, **kwargs: Any) -> None:
        super().__init__(*args, **kwargs)
        _register(type(self))

    def __reduce__(self) -> tuple[type[Self], tuple[dict[str, Any]]]:
        return type(self), (dict(self),)

    @classmethod
    def from_arrays(cls, arrays: dict[str, Any]) -> Self:
        from torch import from_numpy

        batch = cls()
        for name, value in arrays.items():
            batch[name] = from_numpy(value) if isinstance(value, np.ndarray) else value
        return batch

    def to(self, *args: Any, **kwargs: Any) -> Self:
        """Move the tensors in place, as a tokenizer's batch does, and return the batch."""
        for name, value in dict.items(self):
            if hasattr(value, "to"):
                self[name] = value.to(*args, **kwargs)
        return self

    def copy(self) -> Self:
        return type(self)(self)


class PackedBatch(Batch):
    """A batch with `packing_arguments`, not all of which are tensors or have a value for each row.

    `model(**batch)` gets plain numbers, which `torch.compile` needs. Code that looks at the values
    gets numbers that can be moved like the tensors beside them. accelerate can join, send and slice
    only tensors of rows, so it is shown only those, and each batch that it makes gets the rest anew.
    """

    def __init__(self, *args: Any, **kwargs: Any) -> None:
        super().__init__(*args, **kwargs)
        self |= {k: v.plain for k, v in dict.items(self) if isinstance(v, _MovableNumber)}
        positions, labels = (self.get(name) for name in ("position_ids", "labels"))
        if hasattr(positions, "device") and is_accelerate_operation():
            self |= _packing_of(positions, labels)

    def __getitem__(self, name: str) -> Any:
        return _movable(super().__getitem__(name))

    def keys(self) -> Any:
        return self._visible(is_accelerate_operation()).keys()

    def items(self) -> Any:
        return self._visible(is_accelerate_operation()).items()

    def values(self) -> Any:
        return self._visible(rows_only=False).values()

    def _visible(self, rows_only: bool) -> dict[str, Any]:
        hidden = (*BOUNDARY_KEYS, "use_cache") if rows_only else ()
        return {name: _movable(value) for name, value in dict.items(self) if name not in hidden}


class _MovableNumber(int):
    """An int or a bool that `value.to(device)` and the like turn into a plain one."""

    shape = ()

    def __init__(self, plain: int) -> None:
        self.plain = plain

    def __repr__(self) -> str:
        return repr(self.plain)

    def to(self, *args: Any, **kwargs: Any) -> int:
        return self.plain

    cuda = cpu = pin_memory = to


@functools.cache
def _register(kind: type[Batch]) -> None:
    """Make `tree_map` and `torch.load` treat a subclass of dict as they treat a plain one."""
    import torch
    from torch.utils._pytree import register_pytree_node

    register_pytree_node(
        kind,
        lambda batch: (list(batch.values()), list(batch)),
        lambda values, names: kind(zip(names, values, strict=True)),
    )
    if hasattr(torch.serialization, "add_safe_globals"):  # New in torch 2.4.
        torch.serialization.add_safe_globals([kind])


def _packing_of(position_ids: Any, labels: Any) -> Batch:
    """Packing arguments from tensors, where only labels tell a later document from padding."""
    positions = position_ids.cpu().numpy()
    is_further = positions != np.arange(positions.shape[1])
    if labels is not None:
        is_further &= labels.cpu().numpy() != IGNORED
    return Batch.from_arrays(packing_arguments(positions, is_further.any())).to(position_ids.device)


def _movable(value: Any) -> Any:
    import torch

    # The compiler would specialize on the value of a subclass of int, and compile again for each.
    is_number = not torch.compiler.is_compiling() and type(value) in (int, bool)
    return _MovableNumber(value) if is_number else value
