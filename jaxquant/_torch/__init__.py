"""Makes a torch operator of each operation. It is imported when the first tensor arrives."""
