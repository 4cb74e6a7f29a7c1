"""`after_state`: where in an earlier stage's rows the run stopped."""

import dataclasses
import json
import os
from collections.abc import Mapping
from contextlib import suppress
from typing import Any

from tokpack.core.errors import TokpackError, named, option_context, refusal, refuse, shorten
from tokpack.core.options import number
from tokpack.formats import FORMATS
from tokpack.planning.stage import Stage, Stop
from tokpack.storage.failures import failing
from tokpack.storage.urls import locate, shown
from tokpack.training.row_groups import RowGroups, is_loader_state


def read_state(given: Any, storage_options: Mapping[str, Any] | None) -> dict[str, Any]:
    """A `Loader`'s state, with only the keys that say which rows it gave."""
    state, name = given, named("after_state")
    with option_context("after_state"):
        if isinstance(given, str | os.PathLike):
            remedy = (
                "Give a file that holds json.dumps(loader.state_dict()). For a Lightning "
                "checkpoint, give torch.load(path) in Python."
            )
            with failing(f"Cannot read {shown(given)}", remedy, ValueError, RecursionError):
                filesystem, path = locate(given, storage_options)
                state = json.loads(filesystem.cat_file(path))
        with suppress(LookupError, TypeError, ValueError):  # Where Lightning keeps it.
            (state,) = state["loops"]["fit_loop"]["state_dict"]["combined_loader"]
        if not is_loader_state(state):
            raise TokpackError(
                f"{name} is {shorten(state)}, which is not a Loader's state. Give what its "
                "state_dict() returned."
            )
        consumed = number(f"rows_consumed in {name}", state["rows_consumed"], int, 0, 2**62)
        seed = None if state["seed"] is None else number(f"seed in {name}", state["seed"], int, 0)
        found = {"rows_consumed": consumed, "seed": seed}
        with failing(f"left_out in {name} is no list of ranges", "", TypeError, ValueError):
            ranges = [
                [number(name, edge, int, 0, consumed) for edge in (a, b)]
                for a, b in state.get("left_out", [])
            ]
    hashes = {key: str(state[key]) for key in ("rows", "ids") if key in state}
    return found | ({"left_out": ranges} if ranges else {}) | hashes


def with_stops(
    stages: list[Stage], given: list[Stage], state: Mapping[str, Any] | None
) -> list[Stage]:
    """Give each stage its stop: that of `state`, or the one that the stages after it recorded."""
    stops: dict[Stage, list[Stop | None]] = {
        stage: [
            own.get("stop") for later in stages for own in later.earlier if stage.is_listed_as(own)
        ]
        for stage in stages
    }
    if state:
        owner = _owner(state, given)
        (stage,) = (stage for stage in stages if stage.is_listed_as(owner.describe()))
        stops[stage].append({key: state[key] for key in state if key not in ("rows", "ids")})
    for stage, own in stops.items():
        if other := [stop for stop in own if stop != own[0]]:
            refuse(
                f"The run cannot have left {stage.label} both {_in_words(own[0])} and "
                f"{_in_words(other[0])}. Give {named('after')} the stages of one branch, and "
                f"{named('after_state')} a state of the last.",
                "after",
            )
    return [
        dataclasses.replace(stage, stop=own[0] if own else None) for stage, own in stops.items()
    ]


def _owner(state: Mapping[str, Any], given: list[Stage]) -> Stage:
    for stage in given:
        if not (stage.built and FORMATS[stage.record["format"]].holds_rows):
            continue
        if "train" in stage.record["splits"] and RowGroups(stage.built, "train").has_state(state):
            return stage
    raise refusal(
        f"{named('after_state')} was saved on other rows than the train split of "
        f"{' or '.join(stage.label for stage in given)}. Give {named('after')} the folder that its "
        "Loader read.",
        "after_state",
    )


def _in_words(stop: Stop | None) -> str:
    return f"after {stop['rows_consumed']:,} rows of seed {stop['seed']}" if stop else "at its end"
