"""A regular package, so that it comes before the `tests` that some dependencies install."""
