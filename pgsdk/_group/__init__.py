"""How a group is made, changed and closed. Nothing here knows about torch's training stack."""
