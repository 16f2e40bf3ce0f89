"""Methods that search or imagine, in known rules or in a learned model."""
