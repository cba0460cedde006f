"""Exact rewrites that fit a graph to a target's operators and inputs."""
