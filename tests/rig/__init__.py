"""A rig that runs a GPU's machine code without a GPU."""
