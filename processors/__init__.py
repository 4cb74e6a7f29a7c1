"""Processors add or change columns of rows, in a builder's `processors=[...]` or under `.map`."""

from tokpack.processors._processor import Processor
from tokpack.processors.blocks import Blocks
from tokpack.processors.positions import Positions
from tokpack.processors.scaffold import Scaffold
from tokpack.processors.vocab import ReduceVocab

__all__ = ["Blocks", "Positions", "Processor", "ReduceVocab", "Scaffold"]
