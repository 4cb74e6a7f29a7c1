"""Records in, rendered text with its answers' spans out. This stage is private."""
