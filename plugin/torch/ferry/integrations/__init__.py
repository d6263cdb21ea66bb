"""Adapters for frameworks. Each imports its framework, so `ferry` imports none of them."""
