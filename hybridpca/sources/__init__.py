"""Inputs, cut into splits that workers can read for themselves."""
