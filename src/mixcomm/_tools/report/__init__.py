"""Reads benchmark logs, ours and other tools', and compares, checks and draws them.

`readers` turn files into `model.BenchmarkRun`s, and `normalize` gives those the same units.
`findings` and `baseline` check them; `terminal`, `page` and `export` write them out. `timeline` is
apart: it merges traces. This package is not public API.
"""
