"""Where a model runs: the mesh, the hosts, the memory plan and the choices for each back end."""
