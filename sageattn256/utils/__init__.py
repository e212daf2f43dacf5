"""Plumbing that knows nothing of attention."""
