"""The base classes of algorithms, and the option groups and parts that they share."""
