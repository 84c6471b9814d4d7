"""What only the TPU dialect has."""
