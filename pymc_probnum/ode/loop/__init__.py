"""The time loop, forwards and backwards. These modules write LLVM IR."""
