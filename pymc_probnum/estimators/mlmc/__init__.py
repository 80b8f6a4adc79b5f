"""Averages of posterior means over measurements, by binned multilevel Monte Carlo."""
