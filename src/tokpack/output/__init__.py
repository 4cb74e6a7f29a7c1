"""Rows in, a folder out. This private stage writes output folders and reads them back."""
