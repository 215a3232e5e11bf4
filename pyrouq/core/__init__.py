"""What every layer uses: Pyro's handlers and global state, executors, and checks of settings."""
