"""Says why a job is slow or stuck. This package is not public API.

`probes` measures live ranks, `trace_analysis` reads a trace and `flight_recorder` reads torch's
dumps. All give `Facts`, which hold only measurements; `findings` diagnoses from those, and `output`
prints and stores the result.
"""
