from edgeyard.tasks.metrics.agreement import LIMITS, error  # noqa: F401
