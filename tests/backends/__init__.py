"""The mpi and gloo backends, alone and mixed with the others."""
