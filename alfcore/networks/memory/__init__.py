"""Recurrent cores, attention and external memory."""
