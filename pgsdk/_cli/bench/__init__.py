"""`python -m pgsdk bench`: times the collectives beside Gloo and Open MPI."""
