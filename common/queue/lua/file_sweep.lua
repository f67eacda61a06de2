-- Stops counting the bytes of some files that have expired.

forget_expired()
