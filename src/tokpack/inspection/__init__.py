"""`tokpack inspect`: a built dataset, shown so that a person can check it."""
