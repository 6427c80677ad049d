"""Makes a JAX primitive of each operation."""
