"""What an earlier stage held out is never trained on, and what it trained on is never held out."""

from tokpack.engines.engine import Engine
from tokpack.mixing.options import MixOptions
from tokpack.mixing.selection import Selection


def skip_across_stages(selection: Selection, options: MixOptions, engine: Engine) -> Selection:
    if not (history := options.history):
        return selection
    hashes, is_train = selection.index.column("content_hash"), selection.is_in("train")
    selection = selection.skipping(is_train & history.held_out.has(hashes), "held_out_earlier")
    (others,) = (~is_train).nonzero()
    return selection.skipping(others[history.trained.has(hashes[others])], "trained_on_earlier")
