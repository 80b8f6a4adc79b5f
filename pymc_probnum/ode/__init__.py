"""Ordinary differential equations as forward models."""
