"""Decisions for training jobs."""
