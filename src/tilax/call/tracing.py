"""Where `tuning/` and `fuser/` find `function_name`."""

from tilax.tracing.kernel import function_name as function_name
