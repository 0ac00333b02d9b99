"""Graph rewrites. Each is a rule over one node; `pipeline` says which rules run when."""
