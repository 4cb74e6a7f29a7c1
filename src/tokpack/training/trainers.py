"""What accelerate, and so `Trainer` and TRL, may do with a stream and its batches.

On several ranks accelerate divides whatever it is given, in one of three ways:

    dispatched  rank 0 reads a batch for each rank, joins them and sends out equal parts
    sliced      every rank reads all the rows, and keeps its slice of each step
    sharded     every rank reads its own shards of a `datasets` stream, however long they are

It tells the stream nothing, and a program may have an `Accelerator` and still read in a loop of its
own. So the only sure sign is that accelerate is among the callers.
"""

import functools
import inspect
import sys
import threading
from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any, Literal, NamedTuple, Self

from tokpack.core.errors import TokpackError, listing, warn
from tokpack.training.ranks import Ranks

REMEDY = (
    'Give Trainer or SFTTrainer datasets.load_dataset(folder, split="train"), as docs/training.md '
    'shows under "Several ranks". In a loop of your own, read a tokpack.Loader as it is.'
)


class _Division(NamedTuple):
    way: Literal["dispatched", "sliced", "sharded"]
    rank: int
    ranks: int
    joins_batches: bool = False
    flattens: bool = False


class _Readers(NamedTuple):
    """What a thread's callers say of those who read a stream."""

    has_accelerate: bool = False
    has_trl: bool = False
    division: _Division | None = None

    @classmethod
    def calling(cls) -> Self:
        return cls(any(_callers("accelerate.data_loader")), any(_callers("trl.")), _division())


@dataclass
class StreamGuard:
    """A check, made before a stream is divided or read, that no rank loses or repeats rows."""

    ranks: Ranks
    has_even_rows: bool
    # Spawned workers need this stored, as accelerate is not among their callers.
    is_with_accelerate: bool = False
    on_main_thread: _Readers = _Readers()

    def __post_init__(self) -> None:
        # A trainer may yet divide the whole stream, and that shows only when it is read.
        if not {"accelerate", "transformers", "trl"} & sys.modules.keys():
            self.ranks.check_job("stream")

    def __deepcopy__(self, memo: object) -> Self:
        return self

    def begin_pass(self) -> None:
        """Note the callers for the threads on which `datasets` reads interleaved streams.

        Those cannot look for themselves: on another thread's stack, Python 3.11 can deadlock
        (cpython#106883), or hand out a frame that was freed.
        """
        if _is_main_thread():
            self.on_main_thread = _Readers.calling()

    def check(self, is_reading: bool) -> None:
        """`is_reading` says whether rows are about to be read, or only divided."""
        own = _Readers.calling()
        main = own if _is_main_thread() else self.on_main_thread
        self.is_with_accelerate |= own.has_accelerate or main.has_accelerate
        if division := own.division or main.division:
            self._check_division(division)
        elif is_reading and not (self.is_with_accelerate or own.has_trl or main.has_trl):
            self.ranks.check_job("stream")  # TRL only looks at the first row.

    def _check_division(self, division: _Division) -> None:
        if self.ranks.world_size > 1:
            raise _divided_again("stream", self.ranks.world_size, division.ranks)
        if division.way == "sharded":
            fault = "gives each rank whole pieces of the stream, so some run out before others"
        elif division.flattens:
            fault = "cuts each batch among the ranks, and a flattened batch is one row"
        elif division.joins_batches and not self.has_even_rows:
            fault = "joins the ranks' batches, and these rows differ in length"
        else:
            if division.rank == 0:
                _warn_of_repeats()
            return
        raise TokpackError(f"On {division.ranks} ranks, accelerate {fault}. {REMEDY}")


def refuse_prepared_loader(world_size: int) -> None:
    """Raise if a `Loader` begins its loop while accelerate divides an iterable dataset, which wraps it."""
    if world_size > 1 and (state := sys.modules.get("accelerate.state")):
        from torch.utils.data import IterableDataset

        dataset = getattr(state.GradientState().active_dataloader, "dataset", None)
        # A loop that was cut short stays active, and an earlier stage's stream wraps no Loader.
        is_wrapper = isinstance(dataset, IterableDataset) and not hasattr(dataset, "features")
        if is_wrapper and (ranks := state.PartialState().num_processes) > 1:
            raise _divided_again("Loader", world_size, ranks)


def _divided_again(reader: str, world_size: int, ranks: int) -> TokpackError:
    return TokpackError(
        f"This {reader} is one rank's share of {world_size}, and accelerate divides it again "
        f"among {ranks} ranks, so rows would be lost. {REMEDY}"
    )


def refuse_removed_columns(lacking: list[str]) -> None:
    """Raise if the calling `Trainer` has taken one of these columns out of its rows."""
    for _, names in _callers("transformers.trainer"):
        trainer: Any = names.get("self")
        stored = getattr(getattr(trainer, "train_dataset", None), "column_names", None) or ()
        if (removed := [n for n in lacking if n in stored]) and trainer.args.remove_unused_columns:
            raise TokpackError(
                f"Trainer has removed {listing(removed)} from the rows, which the collator needs. "
                "Set remove_unused_columns=False in its arguments."
            )


def is_accelerate_operation() -> bool:
    """Whether the caller's caller is one of accelerate's operations on nested tensors."""
    import torch

    if torch.compiler.is_compiling():
        return False
    return sys._getframe(2).f_globals.get("__name__") == "accelerate.utils.operations"


@functools.cache  # Once a process, and not once an epoch.
def _warn_of_repeats() -> None:
    warn(
        "accelerate fills a stream's last step with rows that it has already given, and Trainer "
        f"resumes a stream at the right row only in its first epoch. {REMEDY}"
    )


def _is_main_thread() -> bool:
    return threading.current_thread() is threading.main_thread()


def _callers(module: str) -> Iterator[tuple[str, dict[str, Any]]]:
    """The name and the variables of each calling function whose module's name starts so."""
    frame = inspect.currentframe()
    while frame:
        if str(frame.f_globals.get("__name__")).startswith(module):
            yield frame.f_code.co_qualname, frame.f_locals
        frame = frame.f_back


def _division() -> _Division | None:
    """How the accelerate that is calling divides rows, if it is calling and has several ranks."""
    divisions = (_division_in(*caller) for caller in _callers("accelerate.data_loader"))
    return next((division for division in divisions if division and division.ranks > 1), None)


def _division_in(function: str, names: dict[str, Any]) -> _Division | None:
    caller, _, method = function.partition(".")
    owner: Any = names.get("self")
    if caller == "IterableDatasetShard":
        return _Division("sliced", owner.process_index, owner.num_processes)
    if caller == "DataLoaderDispatcher" and method != "__init__":
        if getattr(owner, "submesh_tp", None):  # Tensor parallelism: all ranks get the same batch.
            return None
        state, collate = owner.state, owner.collate_fn
        collator = getattr(collate, "data_collator", collate)  # Trainer may have wrapped it.
        ranks = state.process_index, state.num_processes
        flattens = getattr(collator, "flatten", None) is True
        return _Division("dispatched", *ranks, not owner.split_batches, flattens)
    if caller == "prepare_data_loader" and not (
        names["dispatch_batches"] or names["split_batches"]
    ):
        return _Division("sharded", names["process_index"], names["num_processes"])
    return None
