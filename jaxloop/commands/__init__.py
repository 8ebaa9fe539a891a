"""The command line. A command imports JAX only once it runs, so help pages come at once."""
