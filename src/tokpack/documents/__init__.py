"""Records in, documents out: what an encoding is, and that of text."""
