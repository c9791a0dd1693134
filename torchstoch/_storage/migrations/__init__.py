"""All that the package knows of what earlier releases saved. See docs/files.md."""
