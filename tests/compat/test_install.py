"""`tilax.install()` changes the process, so each test starts one."""

from support.processes import python


def test_jax_s_own_matmul_runs_and_backends_start_late():
    script = """
        import jax, numpy as np, tilax
        assert tilax.install() and tilax.install()
        from jax.experimental import pallas as pl
        from jax.experimental.pallas.ops.tpu.matmul import matmul
        import jax.experimental.pallas.triton
        from jax.pallas import tpu
        assert pl.pallas_call is tilax.pallas_call and tpu is tilax.tpu and pl.triton is tilax.triton

        jax.config.update("jax_num_cpu_devices", 3)  # This raises if the backends have started.
        x = np.arange(64, dtype=np.float32).reshape(8, 8)
        np.testing.assert_array_equal(matmul(x, x, block_shape=(4, 4), block_k=2), x @ x)
        print(len(jax.devices("cpu")))
    """
    assert python("-c", script, TILAX_BACKEND="interpreter") == "3\n"


def test_unsupported_device_is_left_alone_and_a_late_install_is_refused():
    script = """
        import sys, warnings, jax, tilax
        jax.config.update("jax_platforms", "tpu")
        with warnings.catch_warnings(record=True) as caught:
            warnings.simplefilter("always")
            assert not tilax.install()
        print(caught[0].message)
        assert "jax.experimental.pallas" not in sys.modules

        jax.config.update("jax_platforms", "cpu")
        import jax.experimental.pallas
        try:
            tilax.install()
        except tilax.TilaxError as error:
            print(error)
    """
    output = python("-c", script)
    assert "left JAX's own Pallas in place, because JAX runs on 'tpu'" in output
    assert "came too late" in output
