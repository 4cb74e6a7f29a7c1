"""The recipe of `synthetic`."""

from tokpack.core import limits
from tokpack.core.errors import TokpackError, named
from tokpack.core.options import option
from tokpack.recipes.recipe import Recipe


class SyntheticRecipe(Recipe):
    """Seeded mock rows for smoke tests and throughput runs, with no downloads."""

    BUILDER = "synthetic"

    num_rows: int = option(10, "Rows to make.", minimum=0, maximum=2**48)
    seq_len: int = option(128, "Tokens a row.", minimum=2, maximum=limits.SEQ_LEN, is_length=True)
    mean_len: float = option(20.0, "The mean length of a sentence, without its EOS.", minimum=0)
    std_len: float = option(6.0, "The standard deviation of that length.", minimum=0)
    max_sentence_len: int = option(64, "Lengths are clamped to 1 to this.", minimum=1)
    vocab_size: int = option(
        100, "Ids, of which 0 is padding and 1 is EOS.", minimum=3, maximum=2**31
    )
    seed: int = option(0, "The seed of the words and the lengths.", minimum=0)

    def check(self) -> None:
        super().check()
        if self.max_sentence_len == 1 and self.seq_len % 2:
            raise TokpackError(
                f"Sentences of one word and EOS cannot fill a row of {self.seq_len}. Raise "
                f"{named('max_sentence_len')}, or make the length even."
            )
