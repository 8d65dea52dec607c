"""Speed, memory and learning benchmarks. Run `python -m benchmarks --help` from the repository root."""
