"""The adapters to and from Gymnasium, in this process and in workers."""
