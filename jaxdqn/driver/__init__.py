"""The one host loop, and all that it shows."""
