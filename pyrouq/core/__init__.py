"""How Pyro programs are run: apart from global state, over many draws, with progress."""
