"""What the model tools compute: reports on a session, and cheaper versions of a file. Printing is left to callers."""
