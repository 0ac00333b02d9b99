"""Functions that write a benchmark model to the path they are given, grouped by the libraries they need."""
