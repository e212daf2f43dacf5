"""Adapters for the programs that host diffusion models."""
