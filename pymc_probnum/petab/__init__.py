"""PEtab problems as PyMC models."""
