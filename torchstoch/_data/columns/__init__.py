"""What the cells of a frame mean: the kind of each column, and the schema that turns cells into codes and back."""
