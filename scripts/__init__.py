"""Programs that write parts of the docs. `make docs` runs them."""
