"""The algorithms: SGD, SAGA and SVRG, and Newton's method."""
