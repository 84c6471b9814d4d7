"""One rule for each JAX primitive, by topic. `converter.rule` and `converter.expansion` say how to write one."""

import importlib
import pkgutil

for _module in pkgutil.iter_modules(__path__):  # Importing a module registers its rules.
    importlib.import_module(f"{__name__}.{_module.name}")
