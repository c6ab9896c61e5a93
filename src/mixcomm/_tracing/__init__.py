"""The call log and the trace, which `csrc/watch` writes. Private to mixcomm."""
