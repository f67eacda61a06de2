"""The loop that joins the queue to the engine, and the engine under it."""
