"""What an earlier stage held out is never trained on, and what it trained on is never held out."""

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
    return selection
