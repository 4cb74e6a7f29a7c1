"""The parts of a mix, and the splits that they give."""

import dataclasses

from tokpack.core.errors import TokpackError, listing, named, option_context, refuse
from tokpack.documents.part import Part
from tokpack.mixing.options import MixOptions
from tokpack.sources.inputs import check_split_name


@dataclasses.dataclass(frozen=True, kw_only=True)
class MixPart(Part):
    options: MixOptions  # The recipe's, with the part's own values laid over them.

    def split_name(self, name: str) -> str:
        """What one of the part's splits is called in the rows."""
        is_own = name == "validation" and self.options.validation_per_part
        return f"validation_{self.name}" if is_own else name


def split_names(parts: list[MixPart]) -> list[str]:
    return list(parts_by_split(parts))


def parts_by_split(parts: list[MixPart]) -> dict[str, list[int]]:
    """The splits of the rows, each with the numbers of the parts that can give it documents."""
    own = [(part.split_name(name), n) for n, part in enumerate(parts) for name in part.splits]
    own += [
        (p.split_name("validation"), n)
        for n, p in enumerate(parts)
        if p.options.validation_fraction
    ]
    found: dict[str, set[int]] = {}
    for name, number in own:
        found.setdefault(name, set()).add(number)
    return {name: sorted(numbers) for name, numbers in found.items()}


def check_splits(options: MixOptions, parts: list[MixPart]) -> None:
    """Refuse options that need a split which the input lacks."""
    splits = dict.fromkeys(name for part in parts for name in part.splits)
    of_train = [
        p.options.share or p.options.repeats or p.options.validation_fraction for p in parts
    ]
    if (options.total_tokens or options.decontaminate or any(of_train)) and "train" not in splits:
        raise TokpackError(
            "Only train is sampled, parted and decontaminated, and the input has "
            f"{listing(splits)}. Choose one with {named('splits', {'train': 'NAME'})}."
        )
    if not options.validation_per_part:
        return
    held = [p for p in parts if p.options.validation_fraction or "validation" in p.splits]
    if not held:
        problem = f"No part has validation documents. Set {named('validation_fraction')}."
        refuse(problem, "validation_per_part")
    for part in held:
        with option_context("mix", str(part.name)), part.in_errors():
            check_split_name(part.split_name("validation"))
