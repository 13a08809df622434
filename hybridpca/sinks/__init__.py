"""Outputs for scored rows."""
