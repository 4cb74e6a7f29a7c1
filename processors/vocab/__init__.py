"""Reduced vocabularies: how one is chosen, stored and applied to rows."""

from tokpack.processors.vocab._map import VocabMap
from tokpack.processors.vocab._reduce import ReduceVocab

__all__ = ["ReduceVocab", "VocabMap"]
