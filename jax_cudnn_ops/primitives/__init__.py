"""JAX primitives. Each takes a Problem and Options as parameters, and channels-first operands."""
