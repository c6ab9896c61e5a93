"""`mixcomm tune`: `streams` and `search` measure, `selection` decides, `session` runs a rank."""
