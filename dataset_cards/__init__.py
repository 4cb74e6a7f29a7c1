"""A card template for each builder. Each is rendered from a folder's provenance."""
