"""A built dataset, shown so that a person can check it. This private stage is `tokpack inspect`."""
