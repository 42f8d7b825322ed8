"""How much memory keys take, found without a stall."""
