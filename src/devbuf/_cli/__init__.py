"""`python -m devbuf`: its arguments, the two demos and the benchmark."""
