"""Starting and supervising whole fleets."""
