"""Alert logic, from frames and faces to transitions. Nothing here reads a clock, a file or the network."""
