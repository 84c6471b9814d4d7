"""JAX calls `initialize` of every module in `jax_plugins` before it starts a backend, so no program imports the rig."""


def initialize():
    from jax._src import hardware_utils
    from rig.driver import kernels

    hardware_utils.has_visible_nvidia_gpu = lambda: True  # It looks for /dev/nvidia0.
    kernels.attach()
