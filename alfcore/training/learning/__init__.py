"""Turning experience into updates."""
