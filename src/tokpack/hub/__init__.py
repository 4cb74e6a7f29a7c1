"""Publishing built datasets on the Hub."""
