"""Timing compiled code, alone and beside other runtimes."""
