"""The primitives of the dialects: atomics, inline PTX and the state of the random generator."""

from tilax.frontend.converter import Converter, Equation, Item, rule
from tilax.frontend.transforms import views_and_values
from tilax.frontend.values import Array, Bundle
from tilax.ir import Buffer, Value, dtypes, ops

_GENERATOR = ("generator key 0", "generator key 1", "generator count")


@rule("tilax_atomic", kinds=("plain", "empty"), compact=True)
def _atomic(cx: Converter, eq: Equation, *leaves: Item) -> Array | None:
    (view,), (mask, (value, expected)) = views_and_values(cx, eq, leaves)
    if 0 in view.shape:
        return Bundle()
    if dtypes.bits(view.dtype) < 8:
        raise cx.unsupported(f"An atomic update of {view.dtype}", "Give the Ref a type of 8 bits or more.")
    buffer, window = view.locate(cx, view.whole(mask))
    if not buffer.size:
        return cx.constant(0, view.dtype)
    old = Value(window.shape, buffer.dtype) if eq.is_used else None
    cx.emit(ops.Atomic(old, eq.params["kind"], buffer, window, value, expected))
    return old


@rule("tilax_assembly")
def _assembly(cx: Converter, eq: Equation, *operands: Value) -> list[Value]:
    results = [Value(aval.shape, aval.dtype) for aval in eq.outputs]
    types = tuple(result.dtype for result in results)
    code, constraints, pack = eq.params["code"], eq.params["constraints"], eq.params["pack"]
    for output, result in enumerate(results):
        cx.emit(ops.Assembly(result, operands, code, constraints, pack, types, output))
    return results


def _generator(cx: Converter) -> list[Buffer]:
    """A kernel that seeds at each grid point gets these privatised."""
    return [cx.lasting_scalar(name, dtypes.UINT32) for name in _GENERATOR]


@rule("tilax_prng_seed")
def _seed(cx: Converter, eq: Equation, *key: Value) -> None:
    for buffer, word in zip(_generator(cx), (*key, cx.constant(0, dtypes.UINT32)), strict=True):
        cx.store(buffer, None, word)


@rule("tilax_prng_draw")
def _draw(cx: Converter, eq: Equation) -> list[Value]:
    buffers = _generator(cx)
    state = [cx.load(buffer) for buffer in buffers]
    cx.store(buffers[-1], None, cx.apply("add", state[-1], 1))
    return state
