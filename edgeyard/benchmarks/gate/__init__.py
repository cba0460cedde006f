"""The regression gate: is a candidate slower than its baseline, or outside a limit?"""
