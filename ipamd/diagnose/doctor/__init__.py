"""The checks of `ipamctl doctor`. `checks.py` lists and runs them; the other modules hold them."""
