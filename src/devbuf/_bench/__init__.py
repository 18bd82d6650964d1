"""What `python -m devbuf bench` runs, and what the fuller benchmarks in tools/bench build on."""
