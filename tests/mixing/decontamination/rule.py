"""The rule of decontamination as a plain loop."""

import unicodedata
from fractions import Fraction

UNSPACED = {"CJK": Fraction(2, 3), "HIRAGANA": Fraction(2, 3), "KATAKANA": Fraction(2, 3)}
UNSPACED |= dict.fromkeys(["THAI", "LAO", "KHMER", "MYANMAR"], Fraction(1, 4))


def weight(character):
    return UNSPACED.get(unicodedata.name(character, "?").replace("-", " ").split()[0], 1)


def words_of(text):
    folded = unicodedata.normalize("NFKC", text).casefold()
    kept = [c for c in folded if c.isspace() or unicodedata.category(c)[0] in "LMN"]
    return "".join(c if weight(c) == 1 else f" {c} " for c in kept).split()


def size(words):
    return sum(weight(word[0]) for word in words)


def runs_of(text, ngram=13):
    words, runs = words_of(text), []
    for start in range(len(words)):
        stop, held = start, 0
        while stop < len(words) and held < ngram:
            stop, held = stop + 1, held + weight(words[stop][0])
        runs += [words[start:stop]] * (held >= ngram)
    runs += [words] * (8 <= size(words) < ngram)
    return {" ".join(r) for r in runs if 2 * len({w for w in r if not w.isdecimal()}) >= size(r)}


def contaminated(records, documents, ngram=13):
    """The numbers of the documents, each a list of texts, that quote records, each a list of strings."""
    runs = {run for r in records for text in [*r, " ".join(r)] for run in runs_of(text, ngram)}
    spelled = [[f" {' '.join(words_of(text))} " for text in texts] for texts in documents]
    return [n for n, texts in enumerate(spelled) if any(f" {r} " in t for t in texts for r in runs)]
