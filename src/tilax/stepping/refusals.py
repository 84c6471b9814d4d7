"""What eager mode cannot run, with the reason and what to do instead."""

from tilax.errors import Location, UnsupportedError

_CHECKER = (
    "Run it under tilax.checked(), which finds races and deadlocks, and look at values with pl.debug_print."
    " To run only another kernel eagerly, name that one: tilax.eager(kernel=name)."
)


def _refusal(what: str, loc: Location | None, cause: str, fix: str) -> UnsupportedError:
    return UnsupportedError(f"Eager mode cannot run {what}.", loc, cause=cause, fix=fix)


def cores_meet(loc: Location | None, evidence: str) -> UnsupportedError:
    cause = f"{evidence} Eager mode runs each core to its end before it starts the next."
    return _refusal("a kernel whose cores wait for each other", loc, cause, _CHECKER)


def gpu_threads(loc: Location | None) -> UnsupportedError:
    cause = "Its threads wait for each other at barriers, and eager mode runs one body at a time."
    return _refusal("a Mosaic GPU kernel", loc, cause, _CHECKER)


def in_checker(loc: Location | None) -> UnsupportedError:
    cause = "tilax.checked() or TILAX_CHECK is on too. The checker runs a trace of the body, and not its Python."
    return _refusal(
        "a kernel in the checker", loc, cause, "Use one at a time: find the fault, then start at its point."
    )


def on_devices(loc: Location | None) -> UnsupportedError:
    cause = "JAX compiles the work of each device there, so the kernel gets no values."
    fix = "Call it on one shard, outside shard_map. If it reaches other devices, run it under tilax.checked()."
    return _refusal("a kernel inside shard_map", loc, cause, fix)


def compiled_around(name: str, loc: Location | None) -> UnsupportedError:
    return _refusal(
        f"{name} in a program that JAX compiles",
        loc,
        "A compiled program has no Python to stop in. JAX compiles a function that is lowered or exported, one whose"
        " jit began before tilax.eager(), and a loop or a branch whose condition it cannot see, as under vmap.",
        "Put `with tilax.eager():` around the outermost call, and call the function itself. Or call the kernel alone.",
    )


def hidden_operand(loc: Location | None) -> UnsupportedError:
    return _refusal(
        "a kernel that reaches a traced value or an outer Ref through an object",
        loc,
        "It finds those in variables, functools.partial and pytrees, but not in the attributes of other objects.",
        "Put the value in a variable that the kernel closes over, or pass it as an argument of the call.",
    )


def global_ref(loc: Location | None) -> UnsupportedError:
    cause = "Only a trace of the body tells which of its calls give the same Ref."
    return _refusal("get_global", loc, cause, "Ask for the buffer in scratch_shapes, or run it under tilax.checked().")


def written_alias(name: str, loc: Location | None) -> UnsupportedError:
    return _refusal(
        f"this write to the aliased input {name}",
        loc,
        "What such an input reads depends on whether the body ever writes it. Only a trace tells that, and this body"
        " cannot be traced, as happens when Python tests or converts a value.",
        "Write to the output's Ref instead, or make the test with pl.when.",
    )


def skipped_buffer(name: str, loc: Location | None) -> UnsupportedError:
    return _refusal(
        f"this use of {name}, which is the buffer of a pipeline that is running",
        loc,
        "Blocks pass through an allocated buffer only if the pipeline is seen to reach it, and the body is not traced.",
        "Pass the buffer to the body through the pipeline's `scratches`, and not through its closure.",
    )


def untraceable_derivative(name: str, loc: Location | None, reason: str) -> UnsupportedError:
    return _refusal(
        f"the derivative of {name}",
        loc,
        f"Tilax derives that from a trace of the body, which failed: {reason}",
        "Test values with pl.when and not with Python's `if`, or look at the kernel outside jax.grad.",
    )
