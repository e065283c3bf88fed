"""One typed configuration: flags, TOML files and Python arguments all end here."""
