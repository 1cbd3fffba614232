"""A recipe becomes components: in this process, or on a cluster."""
