"""What users do around compiling: analyze, benchmark, profile, prune and report."""
