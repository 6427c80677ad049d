"""What the tests share: the oracle, inputs, targets and comparisons."""
