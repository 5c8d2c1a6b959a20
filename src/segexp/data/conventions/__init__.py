"""How people name, lay out and number their files. Training and every verb share these rules."""
