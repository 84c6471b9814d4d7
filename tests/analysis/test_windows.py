"""Each claim about overlap holds when the elements are listed."""

import itertools
import math
import random

import numpy as np

from tilax.analysis.facts import Facts
from tilax.analysis.windows import clashing_axes, covers, disjoint, injective, is_box
from tilax.ir import Affine, Buffer, Lane, Window, dtypes, lane


def random_window(rng):
    shape = rng.randint(1, 4), rng.randint(1, 4)
    steps = [0, 0, 0, 1, 1, -1, 2, 3, 4]
    return Window(
        shape, tuple(lane(0) * rng.choice(steps) + lane(1) * rng.choice(steps) + rng.randrange(6) for _ in "ab")
    )


def elements(window):
    def at(expression, point):
        return expression.substitute(lambda atom: point[atom.axis] if isinstance(atom, Lane) else atom).constant

    return [tuple(at(x, point) for x in window.index) for point in itertools.product(*map(range, window.shape))]


def test_claims_agree_with_the_listed_elements():
    rng, claims = random.Random(0), np.zeros(3, int)
    for _ in range(1500):
        a, b = random_window(rng), random_window(rng)
        if rng.randrange(2):
            b = Window(b.shape, tuple(x + rng.randrange(8) for x in a.index))
        touched = set(elements(a))
        extents = tuple(max(axis) - min(axis) + 1 for axis in zip(*touched, strict=True))
        fills = covers(a, Buffer("b", extents, dtypes.INT32))
        assert not injective(a) or len(touched) == math.prod(a.shape)
        assert not disjoint(a, b, Facts()) or touched.isdisjoint(elements(b))
        assert fills == is_box(a) and (not fills or len(touched) == math.prod(extents))
        claims += injective(a), disjoint(a, b, Facts()), fills
    assert claims.min() > 50


def test_lanes_that_share_an_axis_are_apart_while_the_stride_allows():
    def flattened(stride):
        return Window((3, 4), (lane(0) * stride + lane(1), Affine()))

    assert injective(flattened(4)) and clashing_axes(flattened(3)) == [0, 1]
