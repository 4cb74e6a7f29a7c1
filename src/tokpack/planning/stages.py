"""The earlier stages of a run, which `after` names.

No folder stores which documents it drew. A stage is planned again from its recipe and the token cache,
which reads no tokens, and the plan is checked against the ledger of its folder.
"""

from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from contextvars import ContextVar
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import TYPE_CHECKING, Any

from tokpack.core.errors import TokpackError, log, named, option_context, printable, refuse
from tokpack.engines.engine import Engine
from tokpack.formats.built_folder import Built
from tokpack.formats.provenance import read_provenance
from tokpack.identity.hashing import digest
from tokpack.mixing.decontamination.glued_rule import GLUED_RULE
from tokpack.mixing.decontamination.rule import RULE, Rule
from tokpack.mixing.history import Drawn
from tokpack.planning.comparison import compare_units
from tokpack.processors.flags import ProcessorFlags
from tokpack.recipes.recipe import Recipe
from tokpack.storage.folder import Folder
from tokpack.storage.urls import shown
from tokpack.tokenizing.tokenizer import Tokenizer

if TYPE_CHECKING:
    from tokpack.recipes.mixable import MixableRecipe

# A record without it was decontaminated by the rule of 0.1.0, of shared tokens.
DECONTAMINATED_BY = "decontaminated_by"
# From a recipe file and keywords to its recipe. Only a higher layer can load a builder's script.
OpenRecipe = Callable[[Path, Mapping[str, Any]], Recipe]
# While stages are being opened, each by its path. None marks those that lead to the current one.
_opening: ContextVar[dict[Path, "Stage | None"]] = ContextVar("stages")


@dataclass(eq=False)
class Stage:
    label: str
    recipe: "MixableRecipe"
    fingerprint: str
    built: Built | None = None
    _history: Drawn | None = field(default=None, init=False)

    @property
    def key(self) -> tuple[str, str]:
        """The same for a stage's folder and its recipe file."""
        return self.fingerprint, self.recipe.stamp

    @property
    def stamps(self) -> list[str]:
        """Of its input now, and as it was built. No cached rows may spare a stale folder its check."""
        then = [self.built.provenance["sources_fingerprint"]] if self.built else []
        return list(dict.fromkeys([self.recipe.stamp, *then]))

    @property
    def rule(self) -> Rule | None:
        """That by which it was decontaminated. None stands for the rule of shared tokens."""
        name = self.built.provenance.get(DECONTAMINATED_BY) if self.built else RULE.name
        return {rule.name: rule for rule in (RULE, GLUED_RULE)}.get(str(name))

    def history(self, engine: Engine) -> Drawn:
        """Of this stage alone."""
        if self._history is None:
            with _about(self.label):
                log.info("Planning the earlier stage %s again.", printable(self.label))
                drawn, ledgers = self.recipe.mix(engine, self.rule).history(engine)
                if self.built:
                    self._check(self.built, ledgers)
            files = [*self.recipe.other_inputs]
            self._history = replace(drawn, label=self.label, evaluation_files=files)
        return self._history

    def _check(self, built: Built, ledgers: Mapping[str, Mapping[str, Any]]) -> None:
        for name, split in built.provenance["splits"].items():
            if any(split["ledger"][key] != value for key, value in ledgers[name].items()):
                raise TokpackError(
                    f"Its input no longer gives the documents that the ledger of {name} counts, or "
                    "a result has been corrected since it was built. Restore the input, or build "
                    "that stage again."
                )
        # A copy of the input has other times. A script may read files of which nothing is known.
        if self.recipe.script or len(self.stamps) > 1:
            log.info("Its input may have changed, so its rows are compared with it.")
            compare_units(self.recipe, built, None)


def open_stages(
    locations: Sequence[str], keywords: Mapping[str, Any], tokenizer: Tokenizer, open: OpenRecipe
) -> list[Stage]:
    """These and the stages before them, each once. `keywords` say how to reach their input."""
    opening, found = _opening.get({}), {}
    reset = _opening.set(opening)
    try:
        for location in locations:
            path = Path(location).expanduser().resolve()
            if path not in opening:
                opening[path] = None
                with _about(location):
                    opening[path] = _open_stage(location, path, keywords, open)
            if (stage := opening[path]) is None:
                refuse(
                    f"The stages go in a circle: {location} comes before itself. Fix its "
                    f"{named('after')}.",
                    "after",
                )
            with _about(location):
                _check_tokenizer(stage.recipe.loaded_tokenizer, tokenizer)
            for each in (*stage.recipe.stages, stage):
                if each.key not in found or each.built:  # A folder can be checked.
                    found[each.key] = each
    finally:
        _opening.reset(reset)
    return [found[key] for key in sorted(found)]


def _open_stage(label: str, path: Path, keywords: Mapping[str, Any], open: OpenRecipe) -> Stage:
    if "://" in label or not path.exists():
        raise TokpackError(
            "It is no folder or file of this machine. Give its folder or its recipe file."
        )
    if not path.is_dir():
        recipe = _with_stages(open(path, keywords))
        return Stage(label, recipe, recipe.identity.fingerprint)
    folder = Folder.at(label)
    provenance = read_provenance(folder)
    if "recipe_file" not in provenance:
        raise TokpackError(
            "It has no recipe.yaml that leads to its input. Give a recipe file for it."
        )
    # Processors draw no document, and only Python could give some of them.
    plain = {**keywords, "processors": (), **dict.fromkeys(ProcessorFlags.declared())}
    recipe = _with_stages(open(path / provenance["recipe_file"], plain))
    record = recipe.record | {
        "recipe": recipe.record["recipe"] | {"processors": provenance["recipe"]["processors"]}
    }
    if record.pop(DECONTAMINATED_BY, None) and DECONTAMINATED_BY in provenance:
        record[DECONTAMINATED_BY] = provenance.get(DECONTAMINATED_BY)
    if digest(recipe.fingerprinted(record)) != provenance["fingerprint"]:
        raise TokpackError(
            f"{_difference(record, provenance)} since it was built. Restore that, or build it again."
        )
    return Stage(label, recipe, provenance["fingerprint"], Built(folder, provenance))


def _with_stages(recipe: Any) -> "MixableRecipe":
    if not hasattr(type(recipe), "stages"):
        raise TokpackError(
            f"It is a build of {recipe.BUILDER}. Give one of packed_text or packed_chat."
        )
    _ = recipe.stages
    return recipe


def _difference(now: Mapping[str, Any], then: Mapping[str, Any]) -> str:
    if now["tokenizer"]["sha256"] != then["tokenizer"]["sha256"]:
        return "Its tokenizer has changed"
    sizes = {(s["name"], s["size"]) for found in then["sources"].values() for s in found}
    changed = [
        s for found in now["sources"].values() for s in found if (s["name"], s["size"]) not in sizes
    ]
    if changed:
        return f"Its input {changed[0]['name']} has changed"
    return "Its recipe.yaml, its evaluation data or a stage before it has changed"


def _check_tokenizer(theirs: Tokenizer, ours: Tokenizer) -> None:
    """A later stage may add special tokens and a template, as an instruct model's tokenizer does."""
    if theirs.fingerprint != ours.fingerprint:
        before, now = (t.reference().get_vocab(with_added_tokens=False) for t in (theirs, ours))
        if before != now:
            raise TokpackError(
                f"Its tokenizer, {theirs.name}, differs from {ours.name}. Set {named('tokenizer')} "
                "to one with the same vocabulary."
            )


@contextmanager
def _about(label: str) -> Iterator[None]:
    with option_context("after"):
        try:
            yield
        except TokpackError as error:
            raise TokpackError(f"Cannot follow the stage {shown(label)}. {error}") from None
