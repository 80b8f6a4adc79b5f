"""Finite element forward models: scikit-fem's meshes and elements, solved quickly and often."""
