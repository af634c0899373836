"""The panels of the screen. They draw rows of rich `Text`, so that a model's output is never parsed as markup."""
