"""How much of its data a run reads: epochs, and the shares of a mixture."""
