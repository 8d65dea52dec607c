"""One module per suite of JAX environments. Each has `from_id` and `adopt`, which return a `Source`."""
