"""Starts the ranks of a job on this host, for `mixcomm run` and the other commands."""
