"""Lists of steps, and the threads that run them."""
