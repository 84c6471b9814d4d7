"""The two ways in which a launch fails."""


class Fault(Exception):
    """The code is wrong: a GPU would trap, hang, or give a result that depends on timing."""


class Unsupported(Exception):
    """The emulator lacks something that the code uses."""
