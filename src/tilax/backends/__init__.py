"""From the IR to something that runs. No backend imports another."""
