"""What `compute_on` is made of: marks on ops, the memory spaces of values, and a GPU program's host regions."""
