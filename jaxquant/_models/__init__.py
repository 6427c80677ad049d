"""What the model converters of both frameworks share."""
