"""Takes a communicator's calls to its backends. Fronts reach it through `context`."""
