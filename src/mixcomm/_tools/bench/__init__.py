"""Measures and checks communication calls, ours and other libraries'.

A `Harness` takes a `Case` (one call at one size) and gives a `Result` or a `Skipped` for each of
its adapters. It prints nothing: `formats` does. This package is not public API.
"""
