"""Decoding strategies. Every `Strategy` defined in a module here is found by the catalogue."""
