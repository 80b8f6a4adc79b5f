"""One step as PyTensor graphs: plain, randomised or filtered."""
