"""The `tilax` command."""
