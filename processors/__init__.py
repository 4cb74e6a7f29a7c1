"""Processors add or change columns of rows, in a builder's `processors=[...]` or under `.map`."""

from tokpack.processors.blocks import Blocks
from tokpack.processors.for_trainer import ForTrainer
from tokpack.processors.positions import Positions
from tokpack.processors.processor import Processor
from tokpack.processors.reduce_vocab import ReduceVocab
from tokpack.processors.scaffold import Scaffold

__all__ = ["Blocks", "ForTrainer", "Positions", "Processor", "ReduceVocab", "Scaffold"]
