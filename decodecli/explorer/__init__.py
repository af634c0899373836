"""`decode explore`: a terminal application on the public API. Only the widgets know of Textual."""
