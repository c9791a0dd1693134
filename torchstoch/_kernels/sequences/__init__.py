"""The hot loops of alignments."""
