"""Cutting tiles into programs, loops and partial sums. Each backend has the policy that chooses the cuts."""
