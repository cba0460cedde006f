"""The search for the fastest precision that holds the budget."""
