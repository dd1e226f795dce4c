"""`coach doctor`: what works on this machine, and the fix for the rest."""
