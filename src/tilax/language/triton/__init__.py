"""What only the Triton dialect has."""
