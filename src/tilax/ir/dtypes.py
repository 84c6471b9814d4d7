"""Element types.

Arithmetic happens only in the `COMPUTE` types. Narrower ones are for storage: they can be loaded, stored,
moved, selected, converted, and multiplied in a dot. Complex numbers and random keys never reach the IR.
"""

from functools import cache
from typing import Any, TypeAlias

import ml_dtypes
import numpy as np

DType: TypeAlias = np.dtype[Any]

BOOL: DType = np.dtype(np.bool_)
INT8: DType = np.dtype(np.int8)
UINT8: DType = np.dtype(np.uint8)
INT32: DType = np.dtype(np.int32)
UINT32: DType = np.dtype(np.uint32)
INT64: DType = np.dtype(np.int64)
UINT64: DType = np.dtype(np.uint64)
BFLOAT16: DType = np.dtype(ml_dtypes.bfloat16)
FLOAT16: DType = np.dtype(np.float16)
FLOAT32: DType = np.dtype(np.float32)
FLOAT64: DType = np.dtype(np.float64)

INDEX = INT64
INDEX_TYPES = frozenset({INT32, UINT32, INT64, UINT64})  # What may stand in an index expression.
COMPUTE = INDEX_TYPES | {BOOL, FLOAT32, FLOAT64}


@cache
def is_float(dtype: DType) -> bool:
    return "float" in dtype.name


@cache
def is_integer(dtype: DType) -> bool:
    return "int" in dtype.name


@cache
def is_signed(dtype: DType) -> bool:
    return dtype.name.startswith("int")


@cache
def bits(dtype: DType) -> int:
    if dtype == BOOL:
        return 8
    return int(ml_dtypes.finfo(dtype).bits if is_float(dtype) else ml_dtypes.iinfo(dtype).bits)


@cache
def limits(dtype: DType) -> tuple[int, int]:
    """The least and greatest value of an integer type or of bool."""
    if dtype == BOOL:
        return 0, 1
    info = ml_dtypes.iinfo(dtype)
    return int(info.min), int(info.max)


def integer(width: int, *, signed: bool) -> DType:
    name = f"{'' if signed else 'u'}int{width}"
    return np.dtype(getattr(ml_dtypes, name, name))


def widened(dtype: DType) -> DType:
    """The compute type that holds every value of `dtype`."""
    if dtype in COMPUTE:
        return dtype
    return FLOAT32 if is_float(dtype) else INT32 if is_signed(dtype) else UINT32
