"""`mixcomm tune`: `tournament` measures, `verdicts` decides, and `session` runs a rank's part."""
