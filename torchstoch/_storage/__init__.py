"""Atomic files, versioned archives and their migrations, and the identities of runs. See docs/files.md."""
