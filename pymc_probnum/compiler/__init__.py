"""PyTensor graphs and loops around them, compiled to machine code. It knows no numerics."""
