"""Folders, URLs and files on the Hub, with retries."""
