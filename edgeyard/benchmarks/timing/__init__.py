"""Timing bundles: latency, throughput, load time and memory."""
