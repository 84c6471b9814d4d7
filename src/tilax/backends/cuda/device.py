"""What the choice of tiles needs to know of a GPU."""

from dataclasses import dataclass

TENSOR_COLUMNS = 512  # The tensor memory of an SM that has any.
_SHARED_KILOBYTES = {80: 163, 87: 163, 90: 227, 100: 227, 103: 227}  # For one program. Other GPUs have 99.


@dataclass(frozen=True, slots=True)
class Device:
    capability: int
    sms: int
    shared_bytes: int  # For one program.
    accumulator: int  # The 32-bit lanes that eight warps can hold beside their operands and addresses.


def describe(capability: int, sms: int | None = None) -> Device:
    """Without `sms`, it is the largest part of its generation."""
    has_warp_groups = capability // 10 in (9, 10)
    most_sms = 132 if has_warp_groups else 108 if capability == 80 else 84
    shared_bytes = _SHARED_KILOBYTES.get(capability, 99) * 1024
    return Device(capability, sms or most_sms, shared_bytes, 128 * (256 if has_warp_groups else 128))
