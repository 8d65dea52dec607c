"""The host's training loop, with its progress display, callbacks and checkpointing."""
