"""Documents in, rows out. This package knows nothing of files, tokenizers or `datasets`."""
