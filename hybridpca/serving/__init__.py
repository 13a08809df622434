"""Gets models to their consumers."""
