"""What an earlier stage held out is never trained on, and what it trained on is never held out."""

from tokpack.core.errors import named
from tokpack.core.ledger import URGENT, Ledger
from tokpack.mixing.decontamination.evaluation import Evaluation
from tokpack.mixing.history import History
from tokpack.mixing.selection import Selection


def skip_across_stages(selection: Selection, history: History, evaluation: object) -> Selection:
    for view in history.views(selection.index):
        hashes, is_train = selection.index.hashes(view.of_ids), selection.is_in("train")
        selection = selection.skipping(is_train & view.held_out.has(hashes), "held_out_earlier")
        (others,) = (~is_train).nonzero()
        selection = selection.skipping(
            others[view.trained.has(hashes[others])], "trained_on_earlier"
        )
    return selection.with_finding("train", _lapsed_decontamination(history, evaluation))


def _lapsed_decontamination(history: History, evaluation: object) -> Ledger:
    """What an earlier stage skipped is unseen, so a later one draws it before any repeat."""
    for stage in history.stages:
        for file in stage.evaluation_files:
            if not (isinstance(evaluation, Evaluation) and evaluation.has_file(file)):
                phrase = (
                    f"the earlier stage {stage.label} was decontaminated against {file.name}, but "
                    "this one is not, and may train on what that skipped (add it to "
                    f"{named('decontaminate')} here too)"
                )
                return Ledger(examples={f"{URGENT}decontaminate": phrase})
    return Ledger()
