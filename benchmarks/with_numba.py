"""The kernels of `compilers.py`, for Numba.

Inner loops count from 0 over contiguous slices, so that Numba tests for no negative index and LLVM makes vectors.
"""

from functools import partial

import numba
import numpy as np
from numba import float32, prange

inlined = numba.njit(fastmath=True, error_model="numpy", forceinline=True)
parallel = numba.njit(fastmath=True, error_model="numpy", parallel=True)


def prepare(kernel, inputs, threads):
    numba.set_num_threads(threads)
    return partial(kernel, *inputs)


@inlined
def exp(x):
    """Numba's own calls the C library for each element, which keeps the whole loop scalar."""
    x = min(max(x * float32(1.44269504), float32(-126)), float32(127))
    whole = np.floor(x + float32(0.5))
    f = (x - whole) * float32(0.69314718)
    tail = float32(1 / 6) + f * (float32(1 / 24) + f * (float32(1 / 120) + f * float32(1 / 720)))
    series = float32(1) + f * (float32(1) + f * (float32(0.5) + f * tail))
    return series * np.int32((np.int32(whole) + 127) << 23).view(np.float32)


@parallel
def dequantise(pairs, scales, table):
    out = np.empty(2 * len(pairs), np.float32)
    for group in prange(len(scales)):
        codes, weights, scale = pairs[32 * group : 32 * group + 32], out[64 * group : 64 * group + 64], scales[group]
        for i in range(32):
            pair = codes[i]
            weights[2 * i], weights[2 * i + 1] = table[pair & 15] * scale, table[pair >> 4] * scale
    return out


@parallel
def ragged_softmax(x, starts, _row_of):
    out = np.empty_like(x)
    for row in prange(len(starts) - 1):
        values, weights = x[starts[row] : starts[row + 1]], out[starts[row] : starts[row + 1]]
        highest, total = values[0], float32(0)
        for i in range(len(values)):
            highest = values[i] if values[i] > highest else highest
        for i in range(len(values)):
            weight = exp(values[i] - highest)
            weights[i] = weight
            total += weight
        inverse = float32(1) / total
        for i in range(len(values)):
            weights[i] *= inverse
    return out


@parallel
def swiglu(x, bias):
    width = len(bias) // 2
    x, bias = x.reshape(-1, 2, width), bias.reshape(2, width)
    out = np.empty((len(x), width), np.float32)
    for row in prange(len(x)):
        for i in range(width):
            gate = x[row, 0, i] + bias[0, i]
            out[row, i] = gate / (float32(1) + exp(-gate)) * (x[row, 1, i] + bias[1, i])
    return out.ravel()


@parallel
def n_body(places, charges):
    x, y, z = places[:, 0].copy(), places[:, 1].copy(), places[:, 2].copy()
    out = np.empty_like(places)
    for i in prange(len(x)):
        pull_x = pull_y = pull_z = float32(0)
        for j in range(len(x)):
            dx, dy, dz = x[j] - x[i], y[j] - y[i], z[j] - z[i]
            inverse = float32(1) / np.sqrt(dx * dx + dy * dy + dz * dz + float32(0.01))
            strength = charges[j] * inverse * inverse * inverse
            pull_x += dx * strength
            pull_y += dy * strength
            pull_z += dz * strength
        out[i, 0], out[i, 1], out[i, 2] = pull_x, pull_y, pull_z
    return out


@parallel
def cholesky(points):
    """Vectors run across 64 matrices, as a row of one is too short for them. It touches only the lower triangle."""
    batch, n = points.shape
    out = np.empty((batch, n, n), np.float32)
    for part in prange(batch // 64):
        own = points[64 * part : 64 * part + 64].T.copy()
        factor = np.zeros((n, n, 64), np.float32)
        rest, inverse = np.empty(64, np.float32), np.empty(64, np.float32)
        for j in range(n):
            for i in range(j, n):
                for b in range(64):
                    apart = own[i, b] - own[j, b]
                    rest[b] = float32(1) / (float32(1) + apart * apart) + float32(i == j)
                for k in range(j):
                    for b in range(64):
                        rest[b] -= factor[i, k, b] * factor[j, k, b]
                if i == j:
                    for b in range(64):
                        inverse[b] = float32(1) / np.sqrt(rest[b])
                for b in range(64):
                    factor[i, j, b] = rest[b] * inverse[b]
        for b in range(64):
            for i in range(n):
                for j in range(n):
                    out[64 * part + b, i, j] = factor[i, j, b]
    return out


@parallel
def wave(start):
    """Each field has a column on either side that repeats the far edge, and the new one overwrites the oldest."""
    patches, height, width = start.shape
    out = np.empty_like(start)
    for patch in prange(patches):
        fields = np.empty((2, height, width + 2), np.float32)
        for i in range(height):
            for j in range(width):
                fields[0, i, j + 1] = fields[1, i, j + 1] = start[patch, i, j]
        for step in range(32):
            u, before = fields[step % 2], fields[1 - step % 2]
            for i in range(height):
                u[i, 0], u[i, width + 1] = u[i, width], u[i, 1]
            for i in range(height):
                above, row, below, new = u[i - 1], u[i], u[i + 1 - height], before[i]
                for j in range(width):
                    around = above[j + 1] + below[j + 1] + row[j] + row[j + 2]
                    new[j + 1] = float32(1.2) * row[j + 1] + float32(0.2) * around - new[j + 1]
        for i in range(height):
            for j in range(width):
                out[patch, i, j] = fields[0, i, j + 1]
    return out
