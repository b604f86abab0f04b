"""`edgefer doctor`: diagnostic checks of this machine, each with a remedy for a failure."""
