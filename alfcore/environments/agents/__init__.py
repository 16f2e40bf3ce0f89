"""Environments of several agents, from PettingZoo and from Gymnasium."""
