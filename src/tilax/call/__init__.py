"""`pallas_call`, and the JAX primitive behind it."""

from tilax.call import derivatives as derivatives  # Gives the primitive its rules.
from tilax.call.primitive import trace_kernels
from tilax.call.selection import use_backend

__all__ = ["trace_kernels", "use_backend"]
