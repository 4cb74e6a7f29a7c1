"""What accelerate, and so `Trainer` and TRL, may do with a stream or a `Loader`.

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
from collections.abc import Iterator
from typing import Any, Literal, NamedTuple

from tokpack.core.errors import TokpackError, warn
from tokpack.training.collator import Collator

REMEDY = (
    'Give Trainer or SFTTrainer datasets.load_dataset(folder, split="train"), as docs/training.md '
    'shows under "Several ranks". In a loop of your own, read a tokpack.Loader as it is.'
)
NOT_A_DATASET = f"A Loader gives batches, and is no dataset for a trainer or a DataLoader. {REMEDY}"


class _Division(NamedTuple):
    way: Literal["dispatched", "sliced", "sharded"]
    rank: int
    ranks: int
    joins_batches: bool = False
    collator: Any = None


def refuse_second_division(what: str, world_size: int) -> None:
    """Raise if accelerate is dividing rows that are already one rank's share."""
    if world_size > 1 and (division := _division()):
        raise TokpackError(
            f"This {what} is one rank's share of {world_size}, and accelerate divides it again "
            f"among {division.ranks} ranks, so rows would be lost. {REMEDY}"
        )


def check_stream_division(world_size: int, has_even_rows: bool) -> None:
    """Raise if accelerate is dividing a stream in a way that loses rows or cannot go on."""
    refuse_second_division("stream", world_size)
    if not (division := _division()):
        return
    if division.way == "sharded":
        fault = "gives each rank whole pieces of the stream, so some run out before others"
    elif isinstance(division.collator, Collator) and division.collator.flatten:
        fault = "cuts each batch among the ranks, and a flattened batch is one row"
    elif division.joins_batches and not has_even_rows:
        fault = "joins the ranks' batches, and these rows differ in length"
    else:
        if division.rank == 0:
            _warn_of_repeats()
        return
    raise TokpackError(f"On {division.ranks} ranks, accelerate {fault}. {REMEDY}")


@functools.cache  # Once a process, and not once an epoch.
def _warn_of_repeats() -> None:
    warn(
        "accelerate fills a stream's last step with rows that it has already given, and Trainer "
        f"resumes a stream at the right row only in its first epoch. {REMEDY}"
    )


def check_loader_holder(loader: object, world_size: int) -> None:
    """Raise if a trainer or `Accelerator.prepare` has been given `loader`, and would misread it."""
    for function, names in _callers("trl.", "transformers.trainer", "accelerate.accelerator"):
        if function == "SFTTrainer.__init__" and names["train_dataset"] is loader:
            raise TokpackError(NOT_A_DATASET)
        if not any(value is loader for value in names.values()):
            continue
        owner: Any = names.get("self")
        if function == "Trainer._inner_training_loop":
            if names["resume_from_checkpoint"] and not owner.args.ignore_data_skip:
                raise TokpackError(f"Trainer cannot skip a Loader's batches to resume. {REMEDY}")
            owner = owner.accelerator
        elif function != "Accelerator.prepare":
            continue
        # Ranks that share a model's layers or a row's tokens do read the same rows.
        sharing = getattr(getattr(owner, "parallelism_config", None), "non_data_parallel_size", 1)
        if world_size == 1 < owner.num_processes // sharing:
            raise TokpackError(
                f"accelerate does not divide a Loader, so all {owner.num_processes} ranks would get "
                f"the same rows. Give the Loader its rank and world_size. {REMEDY}"
            )


def warn_of_undivided_loader(world_size: int) -> None:
    """Rank 0 alone may well read a whole split, and ranks that share a model do read the same rows."""
    ranks = sys.modules.get("torch.distributed")
    if not (ranks and ranks.is_available() and ranks.is_initialized()):
        return
    if world_size == 1 and ranks.get_rank() == 1:
        warn(
            f"This Loader gives the same rows to each of the {ranks.get_world_size()} ranks. Give the "
            "Loader its rank and world_size, unless the ranks share one model's work."
        )


def _callers(*modules: str) -> Iterator[tuple[str, dict[str, Any]]]:
    """The name and the variables of each calling function whose module starts with one of these."""
    frame = inspect.currentframe()
    while frame := frame and frame.f_back:
        if str(frame.f_globals.get("__name__")).startswith(modules):
            yield frame.f_code.co_qualname, frame.f_locals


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
        return _Division("dispatched", *ranks, not owner.split_batches, collator)
    if caller == "prepare_data_loader" and not (
        names["dispatch_batches"] or names["split_batches"]
    ):
        return _Division("sharded", names["process_index"], names["num_processes"])
    return None
