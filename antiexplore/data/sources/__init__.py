"""Readers for each dataset source."""
