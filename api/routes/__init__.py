"""The routes. They hold no logic of their own beyond HTTP."""
