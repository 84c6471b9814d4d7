"""The JAX primitive of a call, and how it runs: as a custom call to compiled code, or in an interpreter."""
