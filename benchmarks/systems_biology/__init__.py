"""Published PEtab problems, beside AMICI."""
