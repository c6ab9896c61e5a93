"""Says why a job is slow or stuck. This package is not public API.

`probes` measures live ranks and `history` reads a trace. Both give `Facts`, which hold numbers and
no opinion; `findings` judges those, and `output` prints and stores the result.
"""
