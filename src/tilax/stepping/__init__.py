"""Eager mode: running a kernel's own Python at each grid point, on real arrays.

The call is traced with a stand-in for its body (`body.py`), so the frontend builds its grid, blocks and scratch as it
does for compiled code. The interpreter walks that IR, and calls Python where the stand-in is (`steps.py`). Each
primitive that the body binds goes through its frontend rule and the interpreter at once (`trace.py`).
"""
