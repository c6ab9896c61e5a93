"""Ways to print a run: our own table, and the layouts that people's scripts already read."""
