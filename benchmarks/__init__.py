"""Timings beside peers, and studies too long for the tests."""
