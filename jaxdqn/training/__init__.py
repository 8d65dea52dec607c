"""The fused training loop (act, step, store, learn), and the evaluation of what it learned."""
