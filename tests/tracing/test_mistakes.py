"""A first mistake in a kernel gets its line, its cause and a fix that works, and keeps the class of JAX's error."""

import pickle
import traceback

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax import lax
from jax.errors import (
    ConcretizationTypeError,
    NonConcreteBooleanIndexError,
    TracerArrayConversionError,
    TracerBoolConversionError,
    TracerIntegerConversionError,
    UnexpectedTracerError,
)
from support.mistakes import X, defined, kernel_of, parts, result_of

import tilax as pl
from tilax import mosaic_gpu as plgpu
from tilax import tpu as pltpu
from tilax import triton as pltriton
from tilax.tracing.mistakes import explained

pytestmark = pytest.mark.filterwarnings("error::tilax.TilaxWarning")

WHEN = "@pl.when(i == 1)\ndef _():\n    "
LOOP = "@pl.loop(0, 3)\ndef _(j):\n    "
CARRIED = "@pl.loop(0, 3, init_carry=jnp.zeros(8))\ndef total(j, total):\n    return total + x\no_ref[...] = total"
HALVES = "o_ref[pl.ds(4 * i, 4)] = "
PREFIX = "o_ref[...] = jnp.where(jnp.arange(8) < i + 2, x, 0)"

# The mistake, where `#` marks the line to blame if there are several. JAX's class for it. Words of the summary or the
# cause. Words of the fix. The kernel with that fix, and its result on a grid of 2.
MISTAKES = {
    "arithmetic on a Ref": (
        "o_ref[...] = x_ref * 2", AttributeError, "x_ref is a Ref", "x_ref[...]",
        "o_ref[...] = x_ref[...] * 2", X * 2,
    ),
    "+= on a Ref": (
        "o_ref += x", AttributeError, "o_ref is a Ref", "o_ref[...] += x",
        "o_ref[...] = x\no_ref[...] += x", X * 2,
    ),
    "a Ref stored in a Ref": (
        "o_ref[...] = x_ref", ValueError, "x_ref is a Ref", "x_ref[...]",
        "o_ref[...] = x_ref[...]", X,
    ),
    "a Ref as a pointer": (
        "pltriton.load(x_ref + jnp.arange(8))", AttributeError, "x_ref is a Ref", "x_ref.at[offsets]",
        "o_ref[...] = pltriton.load(x_ref.at[jnp.arange(8)])", X,
    ),
    "a Ref as a count": (
        "n_ref = jax.new_ref(jnp.full(1, 3))\nrange(n_ref) #", TypeError, "n_ref is a Ref", "@pl.loop(0, n_ref[0])",
        "n_ref = jax.new_ref(jnp.full(1, 3))\n@pl.loop(0, n_ref[0])\ndef _(j):\n    o_ref[...] = x + j", X + 2,
    ),
    "a traced slice of a Ref": (
        "x_ref[4 * i : 4 * i + 4]", TracerBoolConversionError, "slice of x_ref", "pl.ds(4 * i, 4)",
        HALVES + "x_ref[pl.ds(4 * i, 4)]", X,
    ),
    "a traced slice in a store": (
        "o_ref[i * 4 : (i + 1) * 4] = x[:4]", TracerBoolConversionError, "slice of o_ref", "pl.ds(i * 4, 4)",
        "o_ref[pl.ds(i * 4, 4)] = x[:4]", X % 4,
    ),
    "a traced slice of a value": (
        "x[4 * i : 4 * i + 4]", IndexError, "slice of x", "pl.ds(4 * i, 4)",
        HALVES + "x[pl.ds(4 * i, 4)]", X,
    ),
    "a traced slice in an update": (
        "x.at[i : i + 2].set(0)", IndexError, "traced bound", "lax.dynamic_update_slice",
        "o_ref[...] = lax.dynamic_update_slice(x, jnp.zeros(2), (i,))", X * (X > 2),
    ),
    "a traced end": ("x_ref[: i + 2]", TracerBoolConversionError, "slice of x_ref", "jnp.where", PREFIX, X * (X < 3)),
    "a traced step": (
        "x_ref[::i]", TracerBoolConversionError, "slice of x_ref", "x_ref[start + step * jnp.arange(size)]",
        HALVES + "x_ref[0 + i * jnp.arange(4)]", [0, 0, 0, 0, 0, 1, 2, 3],
    ),
    "ds with a traced size": (
        "x_ref[pl.ds(0, i + 2)]", AssertionError, "size of pl.ds", "jnp.where", PREFIX, X * (X < 3),
    ),
    "ds with an end": (
        "o_ref[pl.ds(4 * i, 4 * i + 4)] = x[:4]", AssertionError, "a size, not an end", "Python int",
        HALVES + "x[:4]", X % 4,
    ),
    "ds with a traced stride": (
        "x_ref[pl.ds(0, 4, i)]", ValueError, "stride of pl.ds", "stride * jnp.arange(size)",
        HALVES + "x_ref[0 + i * jnp.arange(4)]", [0, 0, 0, 0, 0, 1, 2, 3],
    ),
    "if": (
        "if i == 1: #\n    o_ref[...] = x", TracerBoolConversionError, "`if` cannot test `i == 1`", "@pl.when(i == 1)",
        WHEN + "o_ref[...] = x", X,
    ),
    "if on a call": (
        "if jnp.any(x > 0): #\n    pass", TracerBoolConversionError, "`if`", "@pl.when(jnp.any(x > 0))",
        "@pl.when(jnp.any(x > 0))\ndef _():\n    o_ref[...] = x", X,
    ),
    "if on an element": (
        "if x_ref[1]: #\n    pass", TracerBoolConversionError, "`if`", "@pl.when(x_ref[1])",
        "@pl.when(x_ref[1])\ndef _():\n    o_ref[...] = x", X,
    ),
    "if on an array": (
        "if x > 3: #\n    pass", ValueError, "`x > 3`", "jnp.where(x > 3, a, b)",
        "o_ref[...] = jnp.where(x > 3, x, 0)", X * (X > 3),
    ),
    "if in an expression": (
        "y = x if i == 1 else -x", TracerBoolConversionError, "`if`", "jnp.where(i == 1, a, b)",
        "o_ref[...] = jnp.where(i == 1, x, -x)", X,
    ),
    "and": (
        "pl.when(i > 0 and i < 2)", TracerBoolConversionError, "`and`", "(i > 0) & (i < n)",
        "@pl.when((i > 0) & (i < 2))\ndef _():\n    o_ref[...] = x + i", X + 1,
    ),
    "while": (
        "while i < 5: #\n    i += 1", TracerBoolConversionError, "`while`", "lax.while_loop",
        "o_ref[...] = x + lax.while_loop(lambda i: i < 5, lambda i: i + 1, i)", X + 5,
    ),
    "assert": (
        "assert i < 2", TracerBoolConversionError, "`assert`", 'pl.debug_check(i < 2, "message")',
        'with pl.enable_debug_checks(True):\n    pl.debug_check(i < 2, "message")\no_ref[...] = x', X,
    ),
    "min": (
        "min(i, 3)", TracerBoolConversionError, "`min`", "jnp.minimum", "o_ref[...] = x + jnp.minimum(i, 3)", X + 1,
    ),
    "int": (
        "x_ref[int(x[3])]", ConcretizationTypeError, "`int`", ".astype(jnp.int32)",
        "o_ref[...] = x + x_ref[x[3].astype(jnp.int32)]", X + 3,
    ),
    "item": ("x[3].item()", ConcretizationTypeError, "item", "Leave it as it is", "o_ref[...] = x + x[3]", X + 3),
    "range": (
        "for j in range(i + 2): #\n    pass", TracerIntegerConversionError, "`range`", "@pl.loop(0, i + 2)",
        "@pl.loop(0, i + 2)\ndef _(j):\n    o_ref[...] = x + j", X + 2,
    ),
    "a list indexed": (
        "scales = [2.0, 3.0]\nscales[i] #", TracerIntegerConversionError, "Python container", "jnp.asarray(scales)[i]",
        "o_ref[...] = x * jnp.asarray([x[2], x[3]])[i]", X * 3,
    ),
    "a list of Refs indexed": (
        "refs = [o_ref, x_ref]\nrefs[i] #", TracerIntegerConversionError, "container", "pl.select_ref(i, *refs)",
        "refs = [o_ref, x_ref]\no_ref[...] = pl.select_ref(i, *refs)[...]", X,
    ),
    "a dict indexed": (
        "{0: jnp.sin, 1: jnp.negative}[i]", TypeError, "container", "lax.switch",
        "o_ref[...] = lax.switch(i, [jnp.sin, jnp.negative], x)", -X,
    ),
    "a traced shape": ("jnp.zeros(i + 2)", TypeError, "`jnp.zeros` is given a shape", "mask", PREFIX, X * (X < 3)),
    "arange from a traced start": (
        "jnp.arange(4 * i, 4 * i + 4)", ConcretizationTypeError, "jnp.arange", "start + jnp.arange(size)",
        HALVES + "x_ref[4 * i + jnp.arange(4)]", X,
    ),
    "where with one argument": (
        "jnp.where(x > 3)", ConcretizationTypeError, "depends on the data", "jnp.where(condition, a, b)",
        "o_ref[...] = jnp.where(x > 3, x, 0)", X * (X > 3),
    ),
    "NumPy": (
        "np.square(x)", TracerArrayConversionError, "`np.square`", "jnp.square",
        "o_ref[...] = jnp.square(x)", X**2,
    ),
    "math": (
        "math.floor(x[3])", TypeError, "`math.floor`", "jnp.floor", "o_ref[...] = x + jnp.floor(x[3])", X + 3,
    ),
    "a formatted value": (
        'print(f"{x[0]:.2f}")', TypeError, "formatted", "pl.debug_print",
        'pl.debug_print("x is {}", x[0])\no_ref[...] = x', X,
    ),
    "a value that escapes when": (
        WHEN + "nonlocal x\n    x = x * 2\no_ref[...] = x #", UnexpectedTracerError, "`x` is made in a branch",
        "jnp.where",
        "o_ref[...] = jnp.where(i == 1, x * 2, x)", X * 2,
    ),
    "a value that escapes loop": (
        "total = 0 * x\n" + LOOP + "nonlocal total\n    total += x\no_ref[...] = total #",
        UnexpectedTracerError, "`total` is made in a loop", "init_carry", CARRIED, X * 3,
    ),
    "a value that escapes into another branch": (
        "kept = []\n" + WHEN + "kept.append(-x)\n" + WHEN + "o_ref[...] = kept[0] #",
        UnexpectedTracerError, "made in a branch", "jax.new_ref",
        "ref = jax.new_ref(x)\n" + WHEN + "ref[...] = -x\n" + WHEN + "o_ref[...] = ref[...]", -X,
    ),
    "a total updated under loop": (
        "total = 0 * x\n" + LOOP + "total += x #", UnboundLocalError, "cannot update total", "init_carry",
        CARRIED, X * 3,
    ),
    "a name from under when": (
        WHEN + "y = -x\no_ref[...] = y #", NameError, "y is assigned under pl.when", "lax.cond",
        "o_ref[...] = lax.cond(i == 1, lambda: -x, lambda: x)", -X,
    ),
    "with when": (
        "with pl.when(i == 1): #\n    pass", TypeError, "It is a decorator", "@pl.when(condition)",
        WHEN + "o_ref[...] = x", X,
    ),
    "for in loop": (
        "for j in pl.loop(0, 3): #\n    pass", TypeError, "It is a decorator", "def _(i)",
        LOOP + "o_ref[...] = x + j", X + 2,
    ),
    "calling the function under when": (
        WHEN + "o_ref[...] = x\n_() #", TypeError, "has run it", "Remove the call", WHEN + "o_ref[...] = x", X,
    ),
    "a parameter under when": (
        "@pl.when(i == 1) #\ndef _(x):\n    pass", TypeError, "called with none", "no parameters",
        WHEN + "o_ref[...] = x", X,
    ),
    "no carry parameter": (
        "@pl.loop(0, 3, init_carry=x) #\ndef _(j):\n    pass", TypeError, "wrong parameters", "def _(i, carry)",
        CARRIED, X * 3,
    ),
    "a carry that is not returned": (
        "@pl.loop(0, 3, init_carry=x) #\ndef _(j, total):\n    total += x", TypeError, "does not return",
        "Return the next",
        CARRIED, X * 3,
    ),
    "a carry that changes shape": (
        "lax.fori_loop(0, 3, lambda j, total: total + x, 0.0)", TypeError, "float32[8]", "jnp.zeros(shape, dtype)",
        CARRIED, X * 3,
    ),
    "branches that differ": (
        "lax.cond(i == 1, lambda: x, lambda: 0.0)", TypeError, "different types", "jnp.zeros_like",
        "o_ref[...] = lax.cond(i == 1, lambda: x, lambda: jnp.zeros_like(x))", X,
    ),
    "an array as a bound": (
        "pl.loop(0, jnp.full(1, 3))(lambda j: None)", TypeError, "must be a scalar", "n_ref[0]",
        "pl.loop(0, jnp.full(1, 3)[0])(lambda j: o_ref.set(x + j))", X + 2,
    ),
    "lax.slice from a traced start": (
        "lax.slice(x, (4 * i,), (4 * i + 4,))", TypeError, "`lax.slice`", "lax.dynamic_slice",
        HALVES + "lax.dynamic_slice(x, (4 * i,), (4,))", X,
    ),
    "unrolling a traced count": (
        "pl.loop(0, i + 2, unroll=2)(lambda j: None)", ValueError, "cannot be unrolled", "Leave out unroll",
        "pl.loop(0, i + 2)(lambda j: o_ref.set(x + j))", X + 2,
    ),
    "assigning into a value": (
        "x[0] = 9", TypeError, "x is an array", "x = x.at[0].set(value)",
        "x = x.at[0].set(9)\no_ref[...] = x", [9, *X[1:]],
    ),
    "assigning into a read": (
        "o_ref[:4][0] = 9.0", TypeError, "o_ref[:4] is an array", "o_ref.at[:4][0] = value",
        "o_ref[...] = x\no_ref.at[:4][0] = 9.0", [9, *X[1:]],
    ),
    "assigning to at": (
        "o_ref.at[0] = 9.0", TypeError, "only selects a view", "o_ref[0] = value",
        "o_ref[...] = x\no_ref[0] = 9.0", [9, *X[1:]],
    ),
    "at.add on a Ref": (
        "o_ref.at[0].add(9.0)", AttributeError, "no method add", "o_ref[0] += value",
        "o_ref[...] = x\no_ref[0] += 9.0", [9, *X[1:]],
    ),
    "storing a scalar": (
        "o_ref[...] = 1.0", ValueError, "Invalid shape", "jnp.full_like(o_ref, value)",
        "o_ref[...] = jnp.full_like(o_ref, 1.0)", X * 0 + 1,
    ),
    "storing another dtype": (
        "o_ref[...] = jnp.arange(8)", ValueError, "Invalid dtype", "value.astype(o_ref.dtype)",
        "o_ref[...] = jnp.arange(8).astype(o_ref.dtype)", X,
    ),
    "a mask as an index": (
        "x[x > 3]", NonConcreteBooleanIndexError, "boolean mask", "jnp.where(mask, x, 0)",
        "o_ref[...] = jnp.where(x > 3, x, 0)", X * (X > 3),
    ),
    "a mask as the index of a store": (
        "o_ref[x > 3] = 0.0", ValueError, "boolean mask", "o_ref[...] = jnp.where(mask, value, o_ref[...])",
        "o_ref[...] = x\no_ref[...] = jnp.where(x > 3, 0.0, o_ref[...])", X * (X <= 3),
    ),
    "a mask of the wrong shape": (
        "pl.load(x_ref.reshape(2, 4), ..., mask=jnp.arange(2) < 1)", ValueError, "shape (2,)", "mask[:, None]",
        "o_ref[...] = pl.load(x_ref.reshape(2, 4), ..., mask=(jnp.arange(2) < 1)[:, None]).ravel()", X * (X < 4),
    ),
    "a float index": ("x[i / 2]", TypeError, "not an integer", "Divide with //", "o_ref[...] = x + x[i // 2]", X),
    "too many indices": (
        "x_ref[0, 1]", ValueError, "shape is (8,)", "one index for each",
        "o_ref[...] = x + x_ref[1]", X + 1,
    ),
    "a new axis on a Ref": (
        "x_ref[:, None]", ValueError, "None", "x_ref[...][:, None]", "o_ref[...] = x_ref[...][:, None].sum(1)", X,
    ),
    "a Ref backwards": (
        "x_ref[::-1]", ValueError, "backwards", "x_ref[...][::-1]",
        "o_ref[...] = x_ref[...][::-1]", X[::-1],
    ),
    "a list as an index": ("x_ref[[0, 2]]", ValueError, "list", "jnp.array", "o_ref[...] = x_ref[jnp.arange(8)]", X),
    "when with no condition": (
        "@pl.when #\ndef _():\n    o_ref[...] = x", TypeError, "no condition", "@pl.when(condition)",
        WHEN + "o_ref[...] = x", X,
    ),
    "if on when": (
        "if pl.when(i == 1): #\n    pass", TypeError, "It is a decorator", "@pl.when(condition)",
        WHEN + "o_ref[...] = x", X,
    ),
    "when on a view": (
        "pl.when(x_ref.at[1])", ValueError, "was not read", "pl.when(ref[0] > 0)",
        "@pl.when(x_ref[1] > 0)\ndef _():\n    o_ref[...] = x", X,
    ),
    "ds from a Ref": (
        "x_ref[pl.ds(jax.new_ref(4 * i[None]), 4)]", TypeError, "was not read", "pl.ds(ref[0], size)",
        HALVES + "x_ref[pl.ds(jax.new_ref(4 * i[None])[0], 4)]", X,
    ),
    "a mask as the index of a read": (
        "o_ref[...] = x_ref[x > 3]", ValueError, "boolean mask", "jnp.where(mask, ref[...], 0)",
        "o_ref[...] = jnp.where(x > 3, x_ref[...], 0)", X * (X > 3),
    ),
    "a float index of a Ref": (
        "o_ref[...] = x + x_ref[i / 2]", ValueError, "not an integer", "Divide with //",
        "o_ref[...] = x + x_ref[i // 2]", X,
    ),
    "program_id not called": (
        "pl.program_id * 4", TypeError, "without being called", "pl.program_id(0)",
        "o_ref[...] = x + pl.program_id(0) * 4", X + 4,
    ),
    "program_id past the grid": (
        "pl.program_id(1)", ValueError, "axis that the grid lacks", "from 0",
        "o_ref[...] = x + pl.program_id(0)", X + 1,
    ),
    "a name from Triton": (
        "pl.arange(0, 8)", AttributeError, "pl.arange", "jnp.arange",
        "o_ref[...] = x_ref[jnp.arange(0, 8)]", X,
    ),
    "load as in another dialect": (
        "pltriton.load(x_ref, jnp.arange(8))", TypeError, "wrong arguments", "ref.at[idx]",
        "o_ref[...] = pltriton.load(x_ref.at[jnp.arange(8)])", X,
    ),
    "load of a value": (
        "pltriton.load(x_ref[jnp.arange(8)])", TypeError, "takes a Ref", "ref.at[idx]",
        "o_ref[...] = pltriton.load(x_ref.at[jnp.arange(8)])", X,
    ),
}  # fmt: skip


def raised(body, kind=Exception, **options):
    with pytest.raises(kind) as caught:
        pl.pallas_call(kernel_of(body, **options), X, grid=2)(X)
    return caught.value


@pytest.mark.parametrize("wrong, kind, cause, fix, right, expected", MISTAKES.values(), ids=MISTAKES)
def test_mistake_has_its_line_its_cause_and_a_fix_that_works(wrong, kind, cause, fix, right, expected):
    error = raised(wrong, kind)
    report = parts(error)
    assert isinstance(error, pl.TilaxError)
    assert report.line == next((line.strip() for line in wrong.splitlines() if line.endswith("#")), wrong)
    assert cause in f"{report.summary} {report.cause}"
    assert fix in report.fix
    np.testing.assert_array_equal(result_of(pl.pallas_call(kernel_of(right), X, grid=2)), expected)


BINARY = ["+", "-", "*", "/", "//", "%", "**", "@", "&", "|", "^", "<<", ">>", "<", "<=", ">", ">=", "==", "!="]
USES = [
    *(form.replace("?", op) for op in BINARY for form in ("{} ? 2", "2 ? {}", "x ? {}")),
    *("-{}", "+{}", "~{}", "abs({})", "x += {}", "np.ones(8) * {}", "float({})", "sum({})", "o_ref.set({})"),
    "o_ref.addupdate({})",
    *("{}.sum()", "{}.astype(int)", "{}.mean(axis=0)", "jnp.exp({})", "jnp.where(x > 0, {}, 0)", "jnp.stack([x, {}])"),
    *("lax.exp({})", "lax.add(x, {})", "jax.nn.softmax({})", "np.exp({})", "np.sum({})", "pl.store(o_ref, ..., {})"),
]


@pytest.mark.parametrize("name", ["x_ref", "x_ref.at[:]"])
def test_every_use_of_an_unread_ref_names_it(name):
    """One trace holds them all, as a trace costs more than its report."""
    uses = [use for use in USES if not (name != "x_ref" and use == "sum({})")]  # A view can be iterated over.
    functions = defined(
        "".join(f"def use{n}(x_ref, o_ref, x):\n    {use.format(name)}\n" for n, use in enumerate(uses))
    )
    summaries = {}

    def kernel(x_ref, o_ref):
        o_ref[...] = x = x_ref[...]
        for n, use in enumerate(uses):
            with pytest.raises(pl.TilaxError) as caught, explained():
                functions[f"use{n}"](x_ref, o_ref, x)
            summaries[use] = str(caught.value).partition("\n")[0]

    jax.eval_shape(pl.pallas_call(kernel, X), X)
    assert summaries == dict.fromkeys(uses, f"{name} is a Ref, and is used without being read.")


@pytest.mark.parametrize(
    "test", ["i > 0 or i < 2", "not i", "0 < i < 2", "i in (1, 2)", "(i, i) == (0, 0)", "x[0] and not x[1]"]
)
@pytest.mark.parametrize("form", ["y = {}", "if {}: pass"])
def test_logic_points_to_the_operators(form, test):
    fix = parts(raised(form.format(test), TracerBoolConversionError)).fix
    assert "&, | and ~" in fix and "pl.when" in fix


@pytest.mark.parametrize(
    "body, fix",
    [
        ("x_ref * 2", "[...]"),
        ("x * x_ref", "[...]"),
        ("jnp.exp(x_ref)", "[...]"),
        ("view + 1", "[...]"),
        ("x_ref[i : i + 2]", "pl.ds"),
        ("if i: pass", "pl.when"),
        ("range(i)", "pl.loop"),
    ],
)
def test_code_with_no_source_still_gets_the_fix(body, fix):
    assert fix in parts(raised(body, has_source=False)).fix


@pytest.mark.parametrize(
    "body",
    [
        "x_ref.shap",
        "x.no_such_method()",
        "x + None",
        "x + jnp.ones(3)",
        "x_ref[...] + 'text'",
        "jnp.zeros_like(x_ref, dtype='no such type')",
        "jnp.exp([1.0])",
        "pl.store(o_ref, ..., 'text')",
        "jax.jit(lambda ref, y: y)(x_ref, 'text')",
        "class Odd:\n    def __getattr__(self, name): raise OSError\nodd = Odd()\nodd(1)",
        "[1, 2][5]",
        "{}['key']",
        "undefined_name",
        "f = None\nf()",
        "int('text')",
        "if np.ones(2): pass",
        "assert x_ref.shape == (3,)",
        "raise TypeError('exp got a Ref of type Ref{float32[8]}')",
        "def helper(): y += 1\nhelper()",
    ],
)
def test_other_errors_pass_through(body):
    assert not isinstance(raised(body), pl.TilaxError | OSError)


def test_error_keeps_the_traceback_and_jax_words_and_survives_pickling():
    error = raised("def helper(j):\n    if j: pass\nhelper(i)", TracerBoolConversionError)
    assert [frame.name for frame in traceback.extract_tb(error.__traceback__) if "hand" in frame.filename] == [
        "kernel",
        "helper",
    ]
    assert "Attempted boolean conversion" in str(error)
    copy = pickle.loads(pickle.dumps(error))
    assert (type(copy), str(copy), copy.loc) == (type(error), str(error), error.loc)


def test_kernel_may_catch_the_error_itself():
    body = "try:\n    bool(i)\nexcept jax.errors.TracerBoolConversionError:\n    o_ref[...] = x"
    np.testing.assert_array_equal(result_of(pl.pallas_call(kernel_of(body), X, grid=2)), X)


def test_views_still_compare_with_each_other_and_with_none():
    body = "assert view == view and view != None and view in [None, view]\no_ref[...] = x"
    np.testing.assert_array_equal(result_of(pl.pallas_call(kernel_of(body), X, grid=2)), X)


def test_value_from_a_branch_around_the_call_has_not_escaped():
    def branch(x):
        scale = x[2] * 2

        def kernel(x_ref, o_ref):
            pl.when(x_ref[1] > 0)(lambda: o_ref.set(x_ref[...] * scale))

        return pl.pallas_call(kernel, X)(x)

    assert jax.eval_shape(lambda x: lax.cond(x[1] > 0, branch, jnp.negative, x), X).shape == X.shape


def in_pipeline(kernel, emit_pipeline=pltpu.emit_pipeline, spec=pl.BlockSpec):
    block = spec((8,), lambda i: (i,))
    return lambda x_ref, o_ref: emit_pipeline(kernel, grid=(1,), in_specs=[block], out_specs=[block])(x_ref, o_ref)


def in_core_map(kernel):
    def run(x):
        x_ref, o_ref = jax.new_ref(x), jax.new_ref(x)
        pl.core_map(pltpu.create_tensorcore_mesh("core", num_cores=1))(lambda: kernel(x_ref, o_ref))

    return run


CALLS = {
    "triton": lambda kernel: pl.pallas_call(kernel, X, compiler_params=pltriton.CompilerParams()),
    "mosaic gpu": lambda kernel: pl.pallas_call(kernel, X, compiler_params=plgpu.CompilerParams()),
    "plgpu.kernel": lambda kernel: plgpu.kernel(kernel, out_type=X),
    "pl.kernel": lambda kernel: pl.kernel(kernel, X, mesh=pltpu.create_tensorcore_mesh("core", num_cores=2)),
    "core_map": in_core_map,
    "pipeline": lambda kernel: pl.pallas_call(in_pipeline(kernel), X),
    "gpu pipeline": lambda kernel: plgpu.kernel(
        in_pipeline(lambda _, *refs: kernel(*refs), plgpu.emit_pipeline, plgpu.BlockSpec), out_type=X
    ),
    "grad": lambda kernel: jax.grad(lambda x: pl.pallas_call(kernel, X)(x).sum()),
}


@pytest.mark.filterwarnings("ignore::DeprecationWarning")  # Of `core_map`.
@pytest.mark.parametrize("make", CALLS.values(), ids=CALLS)
def test_every_kind_of_call_explains(make):
    def unread(x_ref, o_ref):
        o_ref[...] = 2 * x_ref

    def branching(x_ref, o_ref):
        if x_ref[0] > 0:
            o_ref[...] = x_ref[...]

    def escaping(x_ref, o_ref):
        kept = []
        pl.when(x_ref[0] > 0)(lambda: kept.append(x_ref[...]))
        o_ref[...] = kept[0]

    for kernel, words in (unread, r"x_ref\[\.\.\.\] gives"), (branching, "pl.when"), (escaping, "made in a branch"):
        with pytest.raises(pl.TilaxError, match=words):
            jax.eval_shape(make(kernel), X)


def test_value_that_escapes_a_pipeline():
    def kernel(x_ref, o_ref):
        kept = []
        in_pipeline(lambda x_block, o_block: kept.append(x_block[...] * x_ref[0]))(x_ref, o_ref)
        o_ref[...] = kept[-1]

    with pytest.raises(UnexpectedTracerError, match=r"(?s)made in an inner function.*= kept\[-1\]"):
        pl.pallas_call(kernel, X)(X)


DOUBLE = "def double(x_ref, o_ref):\n    o_ref[...] = 2 * x_ref[...]\nhalves = pl.BlockSpec((4,), lambda i: (i,))\n"
BLOCKED = "pl.pallas_call(double, X, grid=2, in_specs=[{}], out_specs=halves)(x)"

# The call, words of the summary or the cause, words of the fix, and the call with that fix.
CALL_MISTAKES = {
    "out_shape with no dtype": (
        "pl.pallas_call(double, x.shape)(x)", "a shape alone", "jax.ShapeDtypeStruct(shape, dtype)",
        "pl.pallas_call(double, jax.ShapeDtypeStruct(x.shape, x.dtype))(x)",
    ),
    "the output passed in": (
        "pl.pallas_call(double, X)(x, x)", "2 for the arguments of the call, 1 for out_shape", "Pass only inputs",
        "pl.pallas_call(double, X)(x)",
    ),
    "an array as the kernel": (
        "pl.pallas_call(X, X)(x)", "not a function", "pl.pallas_call(kernel, out_shape)(x)",
        "pl.pallas_call(double, X)(x)",
    ),
    "a kernel called directly": (
        "(lambda x_ref, o_ref: pl.program_id(0))(x, x)", "outside a kernel", "pl.pallas_call(kernel, out_shape)(x)",
        "pl.pallas_call(double, X)(x)",
    ),
    "a kernel that returns": (
        "pl.pallas_call(lambda x_ref, o_ref: 2 * x_ref[...], X)(x)", "must return None", "out_ref[...] = value",
        "pl.pallas_call(double, X)(x)",
    ),
    "a grid from /": (
        "pl.pallas_call(double, X, grid=8 / 4)(x)", "not an integer", "pl.cdiv",
        "pl.pallas_call(double, X, grid=pl.cdiv(8, 4))(x)",
    ),
    "swapped BlockSpec": (
        BLOCKED.format("pl.BlockSpec(lambda i: (i,), (4,))"), "shape comes first", "BlockSpec(block_shape, index_map)",
        BLOCKED.format("pl.BlockSpec((4,), lambda i: (i,))"),
    ),
    "an index map that is a tuple": (
        BLOCKED.format("pl.BlockSpec((4,), (0,))"), "not a function", "lambda i:", BLOCKED.format("halves"),
    ),
    "an index map that returns a slice": (
        BLOCKED.format("pl.BlockSpec((4,), lambda i: pl.ds(4 * i, 4))"), "integer scalars", "which block",
        BLOCKED.format("halves"),
    ),
    "an index map that returns elements": (
        BLOCKED.format("pl.BlockSpec((4,), lambda i: 4 * i)"), "It returns 4", "counts blocks",
        BLOCKED.format("halves"),
    ),
    "if in an index map": (
        BLOCKED.format("pl.BlockSpec((4,), lambda i: 1 if i > 0 else 0)"), "`i > 0`", "jnp.where(i > 0, a, b)",
        BLOCKED.format("pl.BlockSpec((4,), lambda i: jnp.where(i > 0, 1, 0))"),
    ),
    "min in an index map": (
        BLOCKED.format("pl.BlockSpec((4,), lambda i: min(i, 1))"), "`min`", "jnp.minimum",
        BLOCKED.format("pl.BlockSpec((4,), lambda i: jnp.minimum(i, 1))"),
    ),
    "no spec for the output": (
        "pl.pallas_call(lambda x_ref, o_ref: o_ref.set(x_ref[...]), X, grid=2, in_specs=[halves])(x)", "Invalid shape",
        "BlockSpec", BLOCKED.format("halves"),
    ),
}  # fmt: skip


@pytest.mark.parametrize("wrong, cause, fix, right", CALL_MISTAKES.values(), ids=CALL_MISTAKES)
def test_mistake_in_a_call(wrong, cause, fix, right):
    def function(call):
        return defined(f"{DOUBLE}def f(x):\n    return {call}\n")["f"]

    with pytest.raises(pl.TilaxError) as caught:
        function(wrong)(X)
    report = parts(caught.value)
    assert report.line == f"return {wrong}"
    assert cause in f"{report.summary} {report.cause}"
    assert fix in report.fix
    np.testing.assert_array_equal(result_of(function(right)), 2 * X)
