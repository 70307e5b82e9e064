"""`distlog report`: runs as one HTML file. Python prepares the data, and assets/ draws it."""
