"""Collecting in other processes and on other machines, with Ray."""
