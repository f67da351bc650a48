"""The server's side. Importing this package costs nothing: each module is imported when first needed."""
