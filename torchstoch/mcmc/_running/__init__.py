"""`sample`: its loop, its checkpoint, and the trace with its diagnostics."""
