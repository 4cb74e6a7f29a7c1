"""Decontamination: skip the training documents that quote evaluation data."""
