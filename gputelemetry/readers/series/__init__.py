"""Sources that give one reading at a time, under a metric's name and labels: dcgm-exporter in all its forms.

Each reader hands its readings to `points.Points`, which turns them into rows once it has them all.
"""
