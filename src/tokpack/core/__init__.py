"""What every package shares: errors, options, the ledger, ragged arrays and limits."""
