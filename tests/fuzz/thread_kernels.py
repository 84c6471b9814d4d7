"""Random Mosaic GPU kernels that have no race and no deadlock, each a Python program on the public API."""

import math
from dataclasses import dataclass

from fuzz import ring_idioms, share_idioms, thread_idioms
from fuzz.choreography import TABLE, Choreography, Step, indented
from fuzz.kernels import Case
from fuzz.values import listed
from hypothesis import strategies as st

_MOST_IDIOMS, _DEEPEST = 5, 3


@dataclass(frozen=True, repr=False)
class ThreadCase(Case):
    drawn: frozenset = frozenset()  # The names of its idioms, and of their variants.

    imports = Case.imports.replace("tpu as pltpu", "mosaic_gpu as plgpu")


class Kernel(Choreography):
    def __init__(self, draw):
        super().__init__(draw)
        self.grid = self.pick([(1,), (2,), (3,), (3,), (2, 2), (5,)])
        self.grid_names, self.points = tuple(f"g{axis}" for axis in range(len(self.grid))), math.prod(self.grid)
        self.blocks = self.pick([1, 1, 1, 1, 2, 2, 3 if self.points < 4 else 2])
        self.tile = self.pick([(2, 4), (4, 8), (3, 5), (8, 16), (16, 16), (16, 32)])
        self.polls = self.one_in(6)
        self.inputs, self.workspaces, self.preamble = {"table": ((TABLE,), "i32", 0, 4)}, {}, []
        self._idioms, self._depth = 0, 0

    @property
    def spans_cluster(self):
        """Whether every block of the cluster comes here equally often, with memory that the others can reach."""
        return self.blocks > 1 and "b" not in self.here.varies and self.here.scope is self.top

    def input(self, shape, dtype):
        self.inputs[name := self.fresh("x")] = shape, dtype, -8, 9
        return name

    def workspace(self, shape, dtype):
        """An array that is updated in place, and returned."""
        self.workspaces[name := self.fresh("y")] = shape, dtype, -8, 9
        return name

    def source(self, dtype, *, is_alike):
        """A function from a step, and the start and size of some rows, to a tile of a new input."""
        (rows, columns), counters = self.tile, [x.text for x in self.here.counters]
        leading = self.pick([[], [], ["g"]])
        cut = self.pick([(0, 0), (0, 0), (1, 0), (1, 1)])
        shape = *[self.points] * len(leading), self.pick([12, 12, 4]) * rows - cut[0], 2 * columns - cut[1]
        array = self.input(shape, dtype)
        offset = self.pick(["0", "g", *counters, *(f"{x} * 2" for x in counters)])
        row = self.pick(["{k} + {o}"] * 4 + ["5 - {k}", "({k} + {o}) % 3", f"table[({{k}} + {{o}}) % {TABLE}]", "{o}"])
        column = self.pick(["0", "1", "g % 2", "{k} % 2", *["b % 2"] * (not is_alike)])
        shift = self.pick([0, 0, 0, -1])

        def tile(k, part):
            start, size = part
            down = f"pl.ds(jnp.int32({row.format(k=k, o=offset)}) * {rows} + {start + shift}, {size})"
            across = f"pl.ds(jnp.int32({column.format(k=k)}) * {columns}, {columns})"
            return f"{array}.at[{', '.join([*leading, down, across])}]"

        return tile

    def weights(self, dtype, users):
        """A square that each of these threads fetches for itself when the kernel begins."""
        shape, threads = (self.tile[1],) * 2, tuple({x._replace(warp=None): None for x in users})
        square = f"{self.declare('weights', f'plgpu.SMEM({self.threads, *shape}, {dtype})', self.top)}.at[t]"
        landed = f"{self.declare('landed', f'plgpu.Barrier(num_barriers={self.threads})', self.top)}.at[t]"
        copy = f"plgpu.copy_gmem_to_smem({self.input(shape, dtype)}, {square}, {landed})"
        self.top.first.append(Step(threads, (copy, f"plgpu.barrier_wait({landed})")))
        return square + ".transpose((1, 0))" * self.one_in(3)

    def _choices(self):
        """The weight of each idiom here."""
        here, idioms = self.here, thread_idioms
        nests = self._depth < _DEEPEST and self._idioms < _MOST_IDIOMS and here.cost <= 10
        in_threads, is_top = not here.in_warps, here.scope is self.top
        if self.is_even:
            even = {ring_idioms.ring: 3, share_idioms.threads_product: 2, idioms.shares: 1, idioms.compute: 1}
            return even | {idioms.loop: nests, idioms.persistent_loop: nests}
        return {
            share_idioms.threads_product: 2 * in_threads,
            idioms.hand_over: 5,
            ring_idioms.ring: 12,
            idioms.round_trip: 3,
            idioms.compute: 1,
            idioms.shares: 2 * in_threads,
            idioms.accumulate: 2,
            idioms.shared_tile: 1,
            idioms.lock: 1,
            idioms.mixed_waits: 2 * in_threads,
            ring_idioms.paired_product: 8 * (self.spans_cluster and self.blocks == 2 and self.tile[1] % 2 == 0),
            idioms.pipeline: 2 * in_threads,
            idioms.specialised_pipeline: 2 * (in_threads and self.threads > 1),
            idioms.between_blocks: 6 * self.spans_cluster,
            idioms.across_grid: 2 * (self.points > 1 and is_top and here.varies <= {"b"}),
            idioms.loop: 7 * nests,
            idioms.persistent_loop: 3 * (nests and in_threads),
            idioms.branch: 3 * nests,
            idioms.told_count: nests and in_threads,
            idioms.warps: 4 * (nests and in_threads),
            idioms.collective_scope: 3 * (nests and in_threads),
        }

    def block(self):
        self._depth += 1
        if self.is_even and self._idioms == 0:
            self._idioms += 1
            ring_idioms.ring(self)
        for n in range(self.pick([1, 1, 2])):
            if n == 0 or self._idioms < _MOST_IDIOMS:
                self._idioms += 1
                idiom = self.pick([idiom for idiom, weight in self._choices().items() for _ in range(weight)])
                self.drawn.add(idiom.__name__.replace("_", " "))
                idiom(self)
        self._depth -= 1

    def source_text(self):
        arrays, (rows, columns), has_cluster = self.inputs | self.workspaces, self.tile, self.blocks > 1
        block = 'lax.axis_index("b")' if has_cluster else "jnp.int32(0)"
        lines = [
            f'g, b, t = lax.axis_index({self.grid_names}), {block}, lax.axis_index("t")',
            f"acc = jnp.arange({rows * columns}, dtype=i32).reshape{self.tile} + (g * 100 + b * 10 + t + 1)",
            *(f"{name} = jnp.int32(0)" for name in self.tallies),
            *self.preamble,
        ]
        last = Step(tuple(self.workers), ("out[g, b, t] = acc",))
        lines += self.code([*self.top.first, *self.here.body, *self.top.last, last], is_last=True)
        in_axes = [0 if name in self.workspaces else self.pick([0, None]) for name in arrays]
        is_mapped = self.one_in(8) and 0 in in_axes
        self.drawn |= {"vmap"} if is_mapped else set()
        operands = [
            f"rng.integers({low}, {high}, {(2,) * (is_mapped and axis == 0) + shape}).astype({dtype})"
            for axis, (shape, dtype, low, high) in zip(in_axes, arrays.values(), strict=True)
        ]
        call = [
            *(f"{name} = jax.new_ref({name})" for name in self.workspaces),
            "results = plgpu.kernel(",
            "    kernel,",
            f"    out_type=[jax.ShapeDtypeStruct({self.points, self.blocks, len(self.workers), *self.tile}, i32)],",
            "    scratch_types=dict(",
            *(f"        {name}={text}," for name, text in self.top.buffers.items()),
            "    ),",
            f"    grid={self.grid}, grid_names={self.grid_names},",
            f"    cluster={(self.blocks,) * has_cluster}, cluster_names={('b',) * has_cluster},",
            f'    num_threads={self.threads}, thread_name="t",',
            f")({', '.join(arrays)})",
            f"return [{', '.join(['*results', *(f'{name}[...]' for name in self.workspaces)])}]",
        ]
        return "\n".join(
            [
                f"def kernel({', '.join([*arrays, 'out', *self.top.buffers])}):",
                *indented(lines),
                f"\ndef call({', '.join(arrays)}):",
                *indented(call),
                f"\ncall = jax.vmap(call, {listed(in_axes)})" if is_mapped else "",
                f"rng = np.random.default_rng({self.number(0, 3)})",
                f"operands = [{', '.join(operands)}]\n",
            ]
        )


@st.composite
def thread_cases(draw):
    s = Kernel(draw)
    s.block()
    return ThreadCase(s.source_text(), False, s.number(0, 2**16), False, frozenset(s.drawn))
