"""Sweeps and scaling ladders: their trials, their record, and what their losses say."""
