"""Files as frames, arrays and sequences, and the way back into a copy of the same file."""
