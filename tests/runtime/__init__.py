"""The runtime on one host: what it accepts, how it fails, and what it costs."""
