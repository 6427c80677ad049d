"""The public functions. They check arguments, and choose an operation and its options."""
