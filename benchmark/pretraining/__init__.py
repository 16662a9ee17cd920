"""Measures pretraining. See `python -m benchmark.pretraining -h`."""
