"""Fast ODE and PDE models in PyMC, with posteriors that account for solver error."""

import lazy_loader

# The public names are listed in __init__.pyi. They load on first use, so that the estimators
# work without importing PyMC.
__getattr__, __dir__, __all__ = lazy_loader.attach_stub(__name__, __file__)
