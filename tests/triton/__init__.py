"""Run it with Triton on the path, which the default suite lacks."""
