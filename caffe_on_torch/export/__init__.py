"""Nets in other forms."""
