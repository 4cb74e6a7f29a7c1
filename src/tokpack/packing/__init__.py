"""Documents in, rows out. This private stage knows nothing of files, tokenizers or `datasets`."""
