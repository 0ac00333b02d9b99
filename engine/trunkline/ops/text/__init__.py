"""Operators on strings. None of them reads the system's locale."""
