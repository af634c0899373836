"""The parts of the explorer's screen. Each draws rows of rich text, so nothing is ever read as markup."""
