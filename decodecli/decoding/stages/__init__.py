"""Penalties and sampling filters. Every `Stage` defined in a module here is found by the catalogue."""
