"""Processors add or change columns of rows, in a builder's `processors=[...]` or under `.map`."""

from tokpack.processors._processor import Processor

__all__ = ["Processor"]
