"""Power meters behind one interface, and the energy that a run takes."""
