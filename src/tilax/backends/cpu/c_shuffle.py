"""Fixed rearrangements of 32-bit lanes, as few shuffles of two registers. Vectors are C expressions, as `vu32`."""

from collections.abc import Mapping, Sequence
from typing import TypeAlias

Picks: TypeAlias = Mapping[int, tuple[str, int]]  # For each lane that matters, the vector and the lane that it takes.


def pick_lanes(picks: Picks, lanes: int) -> str:
    sources = list(dict.fromkeys(source for source, _ in picks.values()))
    if len(sources) <= 2:
        return _from_two(picks, sources[0], sources[-1], lanes)
    places = {place: (source, place) for source, place in picks.values()}
    if len(places) == len(picks):  # Blends cost less than permutes, and here one permute can follow them all.
        return _shuffle(_blend(places, lanes), None, {n: place for n, (_, place) in picks.items()}, lanes)
    merged: dict[int, tuple[str, int]] = {}
    for part in sources[:2], sources[2:]:
        own = {n: pick for n, pick in picks.items() if pick[0] in part}
        vector = pick_lanes(own, lanes)
        merged |= {n: (vector, n) for n in own}
    return _blend(merged, lanes)


def interleave(vectors: Sequence[str | None], lanes: int) -> list[str]:
    """As many vectors, which hold the first lane of each, then the second, and so on. None leaves gaps of anything."""
    count = len(vectors)
    parts: list[dict[int, tuple[str, int]]] = [{} for _ in vectors]
    for slot, vector in enumerate(vectors):
        if vector is None:
            continue
        places = [divmod(n * count + slot, lanes) for n in range(lanes)]
        # With an odd count no two of its lanes have the same place, so one permute serves every part.
        spread = _shuffle(vector, None, {place: n for n, (_, place) in enumerate(places)}, lanes)
        for n, (part, place) in enumerate(places):
            parts[part][place] = (spread, place) if count % 2 else (vector, n)
    return [pick_lanes(part, lanes) for part in parts]


def _blend(picks: Picks, lanes: int) -> str:
    """Each lane stays in its place."""
    blended, *others = dict.fromkeys(source for source, _ in picks.values())
    for other in others:
        taken = {n: lanes + n for n, (source, _) in picks.items() if source == other}
        blended = _shuffle(blended, other, taken, lanes)
    return blended


def _from_two(picks: Picks, a: str, b: str, lanes: int) -> str:
    indices = {n: place + lanes * (source != a) for n, (source, place) in picks.items()}
    is_blend = all(index % lanes == n for n, index in indices.items())
    if lanes == 8 and a != b and not is_blend:
        # AVX2 permutes only one register at a time. But `vshufps` first packs two lanes of each half of both into one.
        wanted = [sorted({place % 4 for source, place in picks.values() if source == x}) for x in (a, b)]
        if max(map(len, wanted)) <= 2:
            packed = [lanes * x + half + wanted[x][end] for half in (0, 4) for x in (0, 1) for end in (0, -1)]
            slots = {index: slot for slot, index in enumerate(packed)}
            both = f"PICK_PAIRS({a}, {b}, {sum(index % 4 << 2 * n for n, index in enumerate(packed[:4])):#x})"
            return _shuffle(both, None, {n: slots[index] for n, index in indices.items()}, lanes)
    return _shuffle(a, None if a == b else b, indices, lanes)


def _shuffle(a: str, b: str | None, indices: Mapping[int, int], lanes: int) -> str:
    """The lanes without an index keep what `a` has."""
    if all(index == n for n, index in indices.items()):
        return a
    listed = ", ".join(str(indices.get(n, n)) for n in range(lanes))
    return f"PERMUTE({a}, {listed})" if b is None else f"PICK({a}, {b}, {listed})"
