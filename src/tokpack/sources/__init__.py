"""Sources in, records out. This private stage finds sources, plans units and reads them."""
