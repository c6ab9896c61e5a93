"""`native` across hosts, and `tcp`."""
