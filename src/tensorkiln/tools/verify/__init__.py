"""Checking compiled code against an oracle."""
