"""Who is here, what should run, and the next action that makes it so."""
