"""The Mosaic GPU dialect: threads, barriers, and asynchronous copies and products."""
