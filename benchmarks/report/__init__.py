"""Figures and tables for a directory of runs."""
