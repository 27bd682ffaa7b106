"""One operation type, and all that makes it behave like a stock JAX primitive."""
