"""The Mosaic GPU dialect in IR: its teams, who owns which memory, and its views."""
