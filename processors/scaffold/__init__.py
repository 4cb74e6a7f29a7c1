"""Scaffold masks and section-aware blocks, for block diffusion on answers in JSON."""

from tokpack.processors.scaffold.processor import Scaffold

__all__ = ["Scaffold"]
