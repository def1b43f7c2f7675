"""Reading a run: what it kept, and where its time went."""
