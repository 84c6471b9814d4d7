"""All that patches JAX."""
