"""A file for each suite of JAX environments. Each has `from_id` and `adopt`, which give a `Source`."""
