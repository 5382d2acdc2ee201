"""The importer: translates NONMEM control streams into specs."""
