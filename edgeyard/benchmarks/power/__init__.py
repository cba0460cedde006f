"""Power meters behind one contract, and the energy that a span of work takes."""
