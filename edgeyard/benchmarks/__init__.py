"""Measuring bundles: timing, power, profiles, scores and the regression gate."""
