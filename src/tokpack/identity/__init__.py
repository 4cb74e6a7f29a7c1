"""What tells one result from another: fingerprints, and the hash of a user's code."""
