"""Update rules: the optimizers that move the parameters."""
