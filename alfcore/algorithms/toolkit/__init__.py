"""What algorithms are made of: option groups, parts that they hold, and protocols."""
