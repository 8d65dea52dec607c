"""What XLA needs to run a loop fast and correctly: its shape, its scatters, its precision and a sound version."""
