"""Chat records as rendered text, with the spans of its answers."""
