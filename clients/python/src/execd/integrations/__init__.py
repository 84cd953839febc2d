"""Adapters for agent frameworks, a module for each. Only the module that you import needs its framework."""
