"""`mixcomm tune`: `streams` and `tournament` measure, `verdicts` decides, `session` runs a rank."""
