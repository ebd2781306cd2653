"""Evidence across foreign keys: context columns, copies of a parent's attributes, and orphans."""
