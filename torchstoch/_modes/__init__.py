"""Finding the modes of data and of RBMs, weighing them, and moving between them, which block Gibbs cannot do."""
