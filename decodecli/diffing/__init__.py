"""`decode diff`: finds why an exported model behaves differently from its original, one cause at a time."""
