"""Types, argument checks and small helpers, which know no operation."""
