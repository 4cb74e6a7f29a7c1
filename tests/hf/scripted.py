"""A builder class from its gen_kwargs and the function that takes them."""

import datasets

from tokpack.builders import PackedText


def builder_of(gen_kwargs, generate, base=PackedText, hook="_generate_examples", **members):
    def splits(self, dl_manager):
        return [datasets.SplitGenerator("train", gen_kwargs)]

    return type("Mine", (base,), {"_split_generators": splits, hook: generate, **members})
