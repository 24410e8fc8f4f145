"""`octavo bench`: each suite builds cases, and `runner` checks, times and reports them."""
