"""From a certificate to a page, figures, tables and a terminal summary."""
