"""Streams, packing and timing on GPUs. It imports torch, so only jobs that need it load it."""
