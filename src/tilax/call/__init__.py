"""The public calls: `pallas_call`, `kernel`, `core_map` and `emit_pipeline`."""

from tilax.autodiff import derivatives as derivatives  # Gives the primitive of a call its rules.
