"""Other libraries' names over Octavo's ops."""
