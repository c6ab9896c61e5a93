"""Reads benchmark logs, ours and other tools', and compares, judges and draws them.

`readers` turn files into `model.Run`s, and `meanings` puts those on one footing. `findings` and
`baseline` judge them; `terminal`, `page` and `export` write them out. `timeline` is apart: it
merges traces. This package is not public API.
"""
