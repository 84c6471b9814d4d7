"""Runs the calls pickled on standard input against the mock driver, in a process that has no other driver."""

import ctypes
import json
import pickle
import sys

from tilax.runtime import cuda


def run_on_host(mock, job):
    """The job's `arrays` are its operands and then its results. One array may be there twice."""
    arrays, inputs, payload = job["arrays"], job["inputs"], job["payload"]
    ctypes.c_int.in_dll(mock, "failing_copy").value = job.get("failing_copy", 0)
    mock.call_with_arrays.restype = ctypes.c_char_p
    mock.call_with_arrays.argtypes = [*mock.call.argtypes, *[ctypes.c_void_p] * 3]
    words = ctypes.c_int64 * len(arrays)
    facts = [(x.ctypes.data, x.size, x.dtype.kind == "i") for x in arrays]
    layout = [words(*column) for column in zip(*facts, strict=True)]
    error = mock.call_with_arrays(cuda.host_handler(), payload, len(payload), inputs, len(arrays) - inputs, 7, *layout)
    return {"call": "end", "error": error and error.decode(), "arrays": [x.tolist() for x in arrays]}


if __name__ == "__main__":
    mock = ctypes.CDLL(sys.argv[1])
    mock.call.restype = ctypes.c_char_p
    mock.call.argtypes = [
        ctypes.c_void_p,
        ctypes.c_char_p,
        ctypes.c_size_t,
        ctypes.c_int,
        ctypes.c_int,
        ctypes.c_size_t,
    ]
    for job in pickle.load(sys.stdin.buffer):
        if "arrays" in job:
            print(json.dumps(run_on_host(mock, job)), flush=True)
            continue
        payload, sizes, log = job["payload"], job.get("sizes", []), job.get("log", b"")
        ctypes.c_int.in_dll(mock, "capability").value = job.get("capability", 90)
        ctypes.c_int.in_dll(mock, "parameter_count").value = len(sizes)
        (ctypes.c_int * 64).in_dll(mock, "parameter_bytes")[: len(sizes)] = sizes
        ctypes.c_char_p.in_dll(mock, "log_contents").value = log
        ctypes.c_size_t.in_dll(mock, "log_size").value = len(log)
        handler = cuda.handler(synchronous=cuda.is_synchronous(payload))
        error = mock.call(handler, payload, len(payload), *job["buffers"], job.get("stream", 1))
        print(json.dumps({"call": "end", "error": error and error.decode()}), flush=True)
