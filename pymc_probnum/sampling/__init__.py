"""The equation's own posterior, from a cheap solver and a few solves of an accurate one."""
