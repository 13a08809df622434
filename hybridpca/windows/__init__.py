"""Panes, watermarks and window boundaries. Time is an argument."""
