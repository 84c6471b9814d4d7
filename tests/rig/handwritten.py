"""Runs a few lines of PTX on NumPy arrays, for the emulator's own tests."""

import struct

import numpy as np

from rig import ptx

_KERNEL = """
.version 8.4
.target sm_90a
.address_size 64
.extern .shared .align 16 .b8 smem[];
{outside}
.visible .entry test({parameters})
{{
    .reg .pred %p<9>;
    .reg .b16 %h<9>;
    .reg .b32 %r<20>, %t, %program, %smem;
    .reg .b64 %d<9>, %base<9>, %mine<9>, %index;
    mov.u32 %t, %tid.x;
    mov.u32 %program, %ctaid.x;
    mov.u32 %smem, smem;
    mad.lo.u32 %r0, %program, %ntid.x, %t;
    cvt.u64.u32 %index, %r0;
    {addresses}
    {body}
}}
"""


def memory_of(arrays):
    memory = ptx.Memory()
    for array in arrays:
        memory.map(array.ctypes.data, array.nbytes)
    return memory


def run(body, *arrays, threads=32, programs=1, shared_bytes=0, outside="", cooperative=False, extra=()):
    """Changes the arrays in place, and returns the last.

    `%base0` is the address of the first, and `%mine0` that of this thread's row of it. `%t` is the thread's number in
    its program, and `%smem` the start of shared memory. The bytes in `extra` are the parameters `extra0` and so on.
    """
    parameters = [f".param .u64 array{n}" for n in range(len(arrays))]
    parameters += [f".param .align 64 .b8 extra{n}[{len(data)}]" for n, data in enumerate(extra)]
    addresses = "".join(
        f"ld.param.u64 %base{n}, [array{n}]; mad.lo.u64 %mine{n}, %index, {array.strides[0]}, %base{n};"
        for n, array in enumerate(arrays)
    )
    text = _KERNEL.format(outside=outside, parameters=",".join(parameters), addresses=addresses, body=body)
    arguments = [*(struct.pack("<Q", array.ctypes.data) for array in arrays), *extra]
    shape = (programs, 1, 1), (threads, 1, 1)
    ptx.launch(ptx.Module(text).entries["test"], memory_of(arrays), arguments, *shape, shared_bytes, cooperative)
    return arrays[-1] if arrays else None


def evaluate(instruction, dtype, *operands):
    """`instruction result, *operands`, with a thread for each element. A Boolean is a predicate."""
    arrays = [*map(np.ascontiguousarray, operands), np.zeros(len(operands[0]), dtype)]
    lines, names = [], [f"x{n}" for n in range(len(arrays))]
    for n, array in enumerate(arrays):
        lines.append(f".reg .{'pred' if array.dtype == bool else f'b{8 * array.itemsize}'} x{n};")
        if array.dtype == bool:
            lines.append(f"ld.global.u8 %h0, [%mine{n}]; setp.ne.u16 x{n}, %h0, 0;")
        else:
            lines.append(f"ld.global.b{8 * array.itemsize} x{n}, [%mine{n}];")
    lines.append(f"{instruction} {', '.join([names[-1], *names[:-1]])};")
    if dtype is bool:
        lines.append(f"selp.u16 %h0, 1, 0, x{n}; st.global.u8 [%mine{n}], %h0;")
    else:
        lines.append(f"st.global.b{8 * array.itemsize} [%mine{n}], x{n};")
    return run("\n".join(lines), *arrays, threads=len(array))
