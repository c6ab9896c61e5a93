"""The libraries that move data: one file for each, on the protocol in `base`."""
