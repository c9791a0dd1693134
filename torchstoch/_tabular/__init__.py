"""What a model does for its table, in the table's own labels and values."""
