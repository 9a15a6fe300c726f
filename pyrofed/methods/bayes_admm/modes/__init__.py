"""The parts of the search for modes, which `multi_start` runs.

size        How many starts and candidates a model can afford.
exploring   The first exchange, in which each client searches by itself.
weighing    The later ones, in which clients evaluate what the server names.
candidates  The Gaussians that the server improves side by side.
screening   The points from which new candidates are picked.
verdict     When to stop, and whether doubt remains.
lesser      Which other modes to report.
labels      How to give those the labels of the best.
migration   For a search that release 0.1.0 stored.
"""
