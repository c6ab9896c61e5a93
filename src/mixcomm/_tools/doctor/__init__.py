"""Says why a job is slow or stuck. This package is not public API.

`probes` measures live ranks and `trace_analysis` reads a trace. Both give `Facts`, which hold only
measurements; `findings` diagnoses from those, and `output` prints and stores the result.
"""
