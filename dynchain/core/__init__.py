"""The graph and its differentiation, links, hooks and the reporter."""
