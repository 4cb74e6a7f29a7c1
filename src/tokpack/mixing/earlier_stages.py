"""What an earlier stage held out is never trained on, and what it trained on is never held out."""

from tokpack.core.errors import named
from tokpack.core.ledger import URGENT, Ledger
from tokpack.engines.engine import Engine
from tokpack.mixing.options import MixOptions
from tokpack.mixing.selection import Selection


def skip_across_stages(selection: Selection, options: MixOptions, engine: Engine) -> Selection:
    for view in options.history.views(selection.index) if options.history else ():
        hashes, is_train = selection.index.hashes(view.of_ids), selection.is_in("train")
        selection = selection.skipping(is_train & view.held_out.has(hashes), "held_out_earlier")
        (others,) = (~is_train).nonzero()
        selection = selection.skipping(
            others[view.trained.has(hashes[others])], "trained_on_earlier"
        )
    return selection.with_finding("train", _lapsed_decontamination(options))


def _lapsed_decontamination(options: MixOptions) -> Ledger:
    """What an earlier stage skipped is unseen, so a later one draws it before any repeat."""
    for stage in options.history.stages if options.history else ():
        for file in stage.evaluation_files:
            if not (options.evaluation and options.evaluation.has(file)):
                phrase = (
                    f"the earlier stage {stage.label} was decontaminated against {file.name}, but "
                    "this one is not, and may train on what that skipped (add it to "
                    f"{named('decontaminate')} here too)"
                )
                return Ledger(examples={f"{URGENT}decontaminate": phrase})
    return Ledger()
