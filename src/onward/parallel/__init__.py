"""How the model is laid out over processes, behind one interface."""
