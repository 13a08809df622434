"""Model snapshots over fsspec."""
