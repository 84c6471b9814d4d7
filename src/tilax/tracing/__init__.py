"""From a Python kernel and its specs to a `Program`, and the transformations of one."""
