"""Fetch dcgm-exporter's samples from a live Prometheus."""
