"""Meshes that are refined where the outputs need it, as references for the user's own."""
