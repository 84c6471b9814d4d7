"""The kernels of `compilers.py`, for `torch.compile`."""

import torch

compiled = torch.compile(fullgraph=True, dynamic=False)


def prepare(kernel, inputs, threads):
    torch.set_num_threads(threads)
    tensors = [torch.from_numpy(x) for x in inputs]
    return lambda: kernel(*tensors).numpy()


@compiled
def dequantise(pairs, scales, table):
    """One lookup gives both weights of a byte. Looking up each code takes five times as long, or more."""
    byte = torch.arange(256)
    both = torch.stack([table[byte & 15], table[byte >> 4]], 1)
    return (both[pairs.int()].view(-1, 64) * scales[:, None]).ravel()


@compiled
def ragged_softmax(x, starts, row_of):
    weights = torch.exp(x - torch.segment_reduce(x, "max", offsets=starts, unsafe=True)[row_of])
    return weights / torch.segment_reduce(weights, "sum", offsets=starts, unsafe=True)[row_of]


@compiled
def swiglu(x, bias):
    gate, value = (x.view(-1, len(bias)) + bias).chunk(2, 1)
    return (torch.nn.functional.silu(gate) * value).ravel()


@compiled
def n_body(places, charges):
    x, y, z = (coordinate[None, :] - coordinate[:, None] for coordinate in places.T.contiguous())
    strength = charges * torch.rsqrt(x * x + y * y + z * z + 0.01) ** 3
    return torch.stack([(apart * strength).sum(1) for apart in (x, y, z)], 1)


@compiled
def cholesky(points):
    covariance = 1 / (1 + (points[:, :, None] - points[:, None, :]) ** 2) + torch.eye(points.shape[1])
    return torch.linalg.cholesky_ex(covariance).L


@compiled
def wave_step(before, u):
    return 1.2 * u + 0.2 * (u.roll(1, 1) + u.roll(-1, 1) + u.roll(1, 2) + u.roll(-1, 2)) - before


def wave(u):
    before = u
    for _ in range(32):
        before, u = u, wave_step(before, u)
    return u
