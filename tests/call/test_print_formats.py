"""A print gives the text of Python's `format`, on every backend."""

import itertools
import random
from contextlib import nullcontext

import jax
import jax.numpy as jnp
import numpy as np
import pytest

import tilax as pl
from tilax import formats
from tilax.errors import SpecError
from tilax.launch.options import use_backend
from tilax.runtime import cuda_log

X = np.float32([[1.5, -0.25], [1e7, 0.1]])
N = np.int32([255, -3])
LINES = [
    "1.500|     255|0xff|1.500000e+00|+0001.50",
    "-3 255 {-3}",
    "[[1.5 -0.2]",
    " [10000000.0 0.1]] [00ff -003]",
    "[[1.5 -0.25]",
    " [1e+07 0.1]]",
    '%s%n"\\ %%255 \\\\\\-3 é255é  255 True 1 1.50',
]


def prints(x, n):
    pl.debug_print("{:.3f}|{:>8d}|{:#x}|{:e}|{:+08.2f}", x[0, 0], n[0], n[0], x[0, 0], x[0, 0])
    pl.debug_print("{1} {0} {{{1}}}", n[0], n[1])
    pl.debug_print("{:.1f} {:04x}", x[...], n)
    pl.debug_print("{}", x[...])
    values = n[0], n[1], n[0], n[0], 4, n[0] > 0, n[0] > 0, x[0, 0].astype(jnp.bfloat16)
    pl.debug_print('%s%n"\\ {:%>5} {:\\>5} {:é^5} {:{}d} {} {:d} {:.2f}', *values)


def printed(capfd, kernel, *args):
    pl.pallas_call(kernel, ())(*args)
    jax.effects_barrier()
    return capfd.readouterr().out.splitlines()


def test_each_backend_prints_the_same_text(backend, capfd):
    def kernel(x_ref, n_ref):
        prints(x_ref, n_ref)
        jax.debug.print("{x:6.2f} {label:>3} {pair}", x=x_ref[0, 1], label="a", pair=(n_ref[0], n_ref[1]))

    assert printed(capfd, kernel, X, N) == [*LINES, " -0.25   a (255, -3)"]


def test_a_subnormal_number_is_not_printed_as_zero(backend, capfd):
    lines = printed(capfd, lambda x_ref: pl.debug_print("{0} {0:.2e}", x_ref[...]), np.float32([-1e-45, 3e-39]))
    assert lines == ["[-1e-45 3e-39] [-1.40e-45 3.00e-39]"]


def test_the_checker_prints_that_text(capfd):
    with pl.checked():
        assert printed(capfd, prints, X, N) == LINES


@pytest.mark.parametrize("kind", [np.asarray, jnp.asarray, jax.new_ref])
def test_concrete_arrays_print_that_text_at_once(capfd, kind):
    prints(kind(X), kind(N))
    assert capfd.readouterr().out.splitlines() == LINES


def random_specs(draw, sample, count):
    """Those of Python's specs that it accepts for `sample`."""
    options = [
        ["", "", "", "<", ">", "^", "=", "*<", "0=", "0>", "é^", "%="],
        ["", "", "+", "-", " "],
        ["", "", "z"],
        ["", "", "#"],
        ["", "0"],
        ["", "1", "8", "13", "30"],
        ["", "", ",", "_"],
        ["", "", "", ".0", ".1", ".3", ".6", ".17", ".40"],
        ["", "", "", *"bdoxXeEfFgG%"],
    ]
    found = set()
    while len(found) < count:
        spec = "".join(map(draw.choice, options))
        try:
            format(sample, spec)
        except ValueError:
            continue
        found |= {spec} - {""}
    return sorted(found)


def numbers(dtype, rng):
    noise = rng.integers(0, 256, 16 * np.dtype(dtype).itemsize, np.uint8).view(dtype)
    if np.issubdtype(dtype, np.integer):
        limits = np.iinfo(dtype)
        return np.concatenate([noise, np.array([0, 1, 999, 1000, limits.min, limits.max], dtype)])
    limits = np.finfo(dtype)
    edges = [0, 0.5, 2.5, 0.1, 1e-4, 9.9999e-5, 100, 999999.5, 1e15, 1e16, 2.0**-44, 2.0**90, np.inf, np.nan]
    edges = np.array([*edges, limits.max, limits.tiny, limits.smallest_subnormal, *rng.normal(0, 1e3, 4)], dtype)
    return np.concatenate([noise, edges, -edges])


@pytest.mark.parametrize("seed", [0, *(pytest.param(n, marks=pytest.mark.slow) for n in range(1, 20))])
@pytest.mark.parametrize("dtype", [np.float32, np.float64, np.int32, np.int64, np.uint64])
def test_machine_code_matches_python(capfd, dtype, seed):
    values = numbers(dtype, np.random.default_rng(seed))
    specs = [">1", *random_specs(random.Random(seed), values[0].item(), 60)]

    def kernel(x_ref):
        x = x_ref[pl.program_id(0)]
        pl.debug_print("|".join(f"{{0:{spec}}}" for spec in ["", *specs]), x)

    with jax.enable_x64(True), jax.default_device(jax.devices("cpu")[0]):
        pl.pallas_call(kernel, (), grid=len(values))(values)
        jax.effects_barrier()
    lines = capfd.readouterr().out.splitlines()
    for x, line in zip(values, lines, strict=True):
        plain, *found = line.split("|")
        assert plain == formats.render(x)
        assert dict(zip(specs, found, strict=True)) == {spec: format(x.item(), spec) for spec in specs}, x


@pytest.mark.parametrize(
    ("fmt", "value", "error", "words"),
    [
        ("{:d}", X, SpecError, "does not suit a value of dtype float32"),
        ("{:.2d}", N, SpecError, "Precision not allowed"),
        ("{:s}", N, SpecError, "does not suit"),
        ("{:oops}", N, SpecError, "does not suit"),
        ("{:x}", np.zeros(0, np.float32), SpecError, "does not suit"),
        ("{0[1]}", N, SpecError, "cannot be filled"),
        ("{:c}", N, pl.UnsupportedError, "lacks the types c and n"),
        ("{:99999999999d}", N, pl.UnsupportedError, "up to 1000"),
        ("{!s:>9}", N, pl.UnsupportedError, "follows a conversion"),
        ("{0:{0}}", N, pl.UnsupportedError, "known only when"),
        ("{:.2f}", np.complex64([1j]), pl.UnsupportedError, "complex64"),
    ],
)
def test_a_bad_spec_is_refused_at_its_line(fmt, value, error, words):
    printers = pl.debug_print, lambda fmt, x: jax.debug.print(fmt, x, skip_format_check=True)
    for show, scope in itertools.product(printers, (nullcontext, lambda: use_backend("interpreter"))):
        with pytest.raises(error, match=words) as caught, scope():
            pl.pallas_call(lambda x_ref, show=show: show(fmt, x_ref[...]), ())(value)
        assert caught.value.loc.file == __file__


def test_a_spec_is_not_literal_text():
    assert formats.Spec("d") != "d" and formats.Spec("d") == formats.Spec("d")


def test_a_log_without_specs_is_stored_as_it_was(capsys):
    stored = b'[["print", ["x is ", ["int32", [2]]]]]'
    sites = cuda_log.decode(stored)
    assert cuda_log.encode(sites) == stored
    words = np.zeros(cuda_log.RECORDS + 3, np.uint64)
    words[cuda_log.USED], words[-2:] = 3, (7, 8)
    cuda_log.replay(sites, words)
    assert capsys.readouterr().out == "x is [7 8]\n"
    with_spec = [cuda_log.Site("print", (cuda_log.Field("int32", (2,), "#x"),))]
    assert cuda_log.decode(cuda_log.encode(with_spec)) == with_spec
