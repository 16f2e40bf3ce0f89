"""The environments and games that come with alfcore."""
