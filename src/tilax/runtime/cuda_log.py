"""The log in which a GPU kernel leaves what it prints and its first fault.

It is an array of 64-bit words at the start of the workspace. A record is the number of its site, then one word
for each element of the site's values.
"""

import json
import math
from collections.abc import Sequence
from typing import Any, NamedTuple

import numpy as np

from tilax.errors import BoundsError, KernelError
from tilax.formats import render

USED = 0  # How many words the printed records asked for, which may be more than there are.
FAULTS = 1  # How many programs failed. The first writes its record at FAULT.
FAULT = 2
RECORDS = 256
RECORD_WORDS = 2**20


class Field(NamedTuple):
    dtype: str
    shape: tuple[int, ...]
    spec: str = ""  # Python's format spec. It is stored only if there is one, and 0.1.0 never has.


class Site(NamedTuple):
    kind: str  # "print", "bounds" or "check".
    pieces: tuple[str | Field, ...]


def encode(sites: Sequence[Site]) -> bytes:
    def stored(piece: str | Field) -> Any:
        return piece[:2] if isinstance(piece, Field) and not piece.spec else piece

    return json.dumps([(site.kind, list(map(stored, site.pieces))) for site in sites]).encode()


def decode(data: bytes) -> list[Site]:
    return [
        Site(kind, tuple(x if isinstance(x, str) else Field(x[0], tuple(x[1]), *x[2:]) for x in pieces))
        for kind, pieces in json.loads(data)
    ]


def replay(sites: Sequence[Site], words: np.ndarray[Any, Any]) -> None:
    """Print the lines that the log holds, and raise its fault if it has one."""
    records, asked = words[RECORDS:], int(words[USED])
    start = 0
    while start < min(asked, len(records)):
        site = sites[int(records[start])]
        end = start + 1 + sum(math.prod(piece.shape) for piece in site.pieces if isinstance(piece, Field))
        if end > len(records):
            break
        print(_fill(site, records[start + 1 : end]), flush=True)
        start = end
    if start < asked:
        print(f"[Tilax left out the rest: one launch prints at most {len(records)} numbers.]", flush=True)
    if words[FAULTS]:
        site = sites[int(words[FAULT])]
        raise (BoundsError if site.kind == "bounds" else KernelError)(_fill(site, words[FAULT + 1 : RECORDS]))


def _fill(site: Site, words: np.ndarray[Any, Any]) -> str:
    text = []
    for piece in site.pieces:
        if isinstance(piece, Field):
            dtype, size = np.dtype(piece.dtype), math.prod(piece.shape)
            values = words[:size].astype(f"u{dtype.itemsize}").view(dtype).reshape(piece.shape)
            text.append(render(values, piece.spec))
            words = words[size:]
        else:
            text.append(piece)
    return "".join(text)
