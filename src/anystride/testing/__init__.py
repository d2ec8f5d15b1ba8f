"""Tools that test an operator over every memory layout. They serve anystride's own tests, and are not yet public."""
