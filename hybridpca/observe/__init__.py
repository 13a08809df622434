"""Metrics, dashboards and the report."""
