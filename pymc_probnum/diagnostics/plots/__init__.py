"""Pictures of fits and studies.

Each function returns an ArviZ `PlotCollection`, drawn with Matplotlib. Save it with `savefig`, and
restyle it through `viz`, which holds the figure, the axes (`viz["plot"]`) and each named visual.
"""
